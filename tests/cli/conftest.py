import json
from typing import NamedTuple

import numpy as np
import pytest

from tcrjax.cli import main
from tests.rows import correlated


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        """The summary, of a command whose status is 1 just when its answer is no."""
        assert self.status in (0, 1), self.err
        summary = json.loads(self.out)
        unproven = "edited" in summary and set(summary["verdicts"].values()) != {"removed"}
        assert self.status == bool(unproven or (summary.get("auto") and not summary["met"]))
        return summary


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in a fresh folder that holds `rows.npz`."""
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", **correlated()._asdict())

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        return Result(stop.value.code, *capsys.readouterr())

    return run
