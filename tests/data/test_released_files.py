"""Files that a release wrote must always load. Never rewrite them: a new format adds a folder."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tcrjax as tcr
from tcrjax.data._saved import KINDS

FILES = sorted(Path(__file__).parent.glob("format-*/*.safetensors"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_gives_the_output_that_it_gave_when_saved(path):
    recorded, loaded = json.loads((path.parent / "outputs.json").read_bytes()), tcr.load(path)
    found = getattr(loaded, "encode", loaded)(np.float32(recorded["rows"]))
    np.testing.assert_allclose(found, recorded[path.stem], atol=2e-4, rtol=1e-3)


def test_every_kind_has_a_file():
    saved = b"".join(path.read_bytes() for path in FILES)
    assert {kind.decode() for kind in re.findall(rb'kind\\": \\"(\w+)', saved)} >= set(KINDS)
