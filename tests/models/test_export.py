"""Every eraser that needs no label, in PyTorch, ONNX and sentence-transformers."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.editing import Rowwise
from tcrjax.erasers import CATALOGUE, make_eraser
from tests.erasers.methods import CONCEPT, FEATURES, KEY
from tests.erasers.test_contract import fit

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch

ALONE = "import sys\nsys.modules.update(jax=None, tcrjax=None)\nimport numpy as np, torch\n"


def test_every_eraser_runs_without_tcrjax_or_jax(tmp_path):
    erasers = {name: fit(name) for name in CATALOGUE}
    erasers["pca"] = tcr.erasers.pca(FEATURES, 3)
    rows = FEATURES + np.random.default_rng(0).normal(size=FEATURES.shape).astype(np.float32)
    for name, eraser in erasers.items():
        module, tokens = eraser.to_torch(), torch.tensor(rows).reshape(10, 20, -1)
        assert_allclose(module(tokens), eraser(tokens), atol=1e-4, err_msg=name)
        assert module(tokens.bfloat16()).dtype == torch.bfloat16
        torch.save(module, tmp_path / f"{name}.pt")
        tcr.models.export(eraser, tmp_path / f"{name}.pt2", "torch")
        tcr.models.export(eraser, tmp_path / f"{name}.onnx", "onnx")
    np.savez(tmp_path / "rows.npz", rows=rows, **{k: own(rows) for k, own in erasers.items()})
    program = f"""{ALONE}
import onnxruntime
saved = np.load("rows.npz")
for name in {list(erasers)}:
    session = onnxruntime.InferenceSession(name + ".onnx")
    pickled = torch.load(name + ".pt", weights_only=False)
    modules = torch.export.load(name + ".pt2").module(), pickled
    for rows in (saved["rows"], saved["rows"][:1]):
        found = [module(torch.tensor(rows)) for module in modules]
        for own in (*found, *session.run(["edited"], dict(features=rows))):
            np.testing.assert_allclose(own, saved[name][: len(rows)], atol=1e-4, err_msg=name)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


def test_gradients_pass_through_the_module():
    eraser, rows = tcr.erasers.leace(FEATURES, CONCEPT), torch.tensor(FEATURES, requires_grad=True)
    eraser.to_torch()(rows).square().sum().backward()
    assert_allclose(rows.grad, jax.grad(lambda x: (eraser(x) ** 2).sum())(FEATURES), atol=1e-4)


def test_an_operation_without_a_translation_is_named():
    with pytest.raises(ValueError, match=r"JAX's 'cumsum'"):
        make_eraser("custom", [Rowwise(lambda row: jnp.cumsum(row), 4)]).to_torch()


def test_an_encoder_ends_in_the_eraser(tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [f"{who} is {age} years old." for who in ("He", "She") for age in range(20, 40)]
    rows, gender = SentenceTransformer(name).encode(texts), np.arange(40) // 20
    network = tcr.mlp(384, hidden=(8, 8), residual=True, key=KEY)
    network = jax.tree.map(lambda leaf: leaf + 0.05, network)
    first = make_eraser("custom", [network, tcr.mlp(384, 16, key=KEY)])
    eraser = first.followed_by(tcr.erasers.leace(first(rows), gender))
    tcr.models.export(eraser, tmp_path / "encoder", "sentence-transformers", name)
    np.save(tmp_path / "edited.npy", eraser(rows))
    program = f"""{ALONE}
from sentence_transformers import SentenceTransformer
found = SentenceTransformer("encoder").encode({texts})
np.testing.assert_allclose(found, np.load("edited.npy"), atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
    for own, path, message in [
        (eraser, "encoder", "folder that exists"),
        (fit("leace"), "other", "gives 384 columns"),
        (fit("obliviator"), "other", "no layer for this eraser's KernelStage"),
    ]:
        with pytest.raises(ValueError, match=message):
            tcr.models.export(own, tmp_path / path, "sentence-transformers", name)
    assert {path.name for path in tmp_path.iterdir()} == {"encoder", "edited.npy"}
