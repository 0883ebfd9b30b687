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
from tests.erasers.methods import CONCEPT, FEATURES, KEY, TASK
from tests.erasers.test_contract import fit

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch

ALONE = "import sys\nsys.modules.update(jax=None, tcrjax=None)\nimport numpy as np, torch\n"


def test_every_eraser_runs_without_tcrjax_or_jax(tmp_path):
    erasers = {name: fit(name) for name, own in CATALOGUE.items() if not own.needs_label}
    erasers["auto"] = tcr.fit("auto", FEATURES, CONCEPT, task=TASK, key=KEY).eraser
    erasers["pca"] = tcr.erasers.pca(FEATURES, 3)
    rows = FEATURES + np.random.default_rng(0).normal(size=FEATURES.shape).astype(np.float32)
    for name, eraser in erasers.items():
        module, tokens = eraser.to_torch(), torch.tensor(rows).reshape(10, 20, -1)
        assert_allclose(module(tokens), eraser(tokens), atol=1e-4, err_msg=name)
        assert module(tokens.bfloat16()).dtype == torch.bfloat16
        torch.save(module, tmp_path / f"{name}.pt")
        for file, to in [(f"{name}.pt2", "torch"), (f"{name}.onnx", "onnx")]:
            tcr.models.export(eraser, tmp_path / file, to, with_secret=True, accept_leakage=True)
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


@pytest.mark.parametrize("name", [name for name, own in CATALOGUE.items() if own.needs_label])
def test_an_eraser_that_needs_labels_is_refused_where_there_are_none(name, tmp_path):
    with pytest.raises(ValueError, match=r"needs each row's concept.*onnx or torch"):
        tcr.models.export(fit(name), tmp_path / "out", "sentence-transformers", "./absent")
    with pytest.raises(ValueError, match="need no label"):
        tcr.models.scrub(torch.nn.Identity(), [], method=name)
    assert not list(tmp_path.iterdir())


def test_gradients_pass_through_the_module():
    eraser, rows = tcr.erasers.leace(FEATURES, CONCEPT), torch.tensor(FEATURES, requires_grad=True)
    eraser.to_torch()(rows).square().sum().backward()
    assert_allclose(rows.grad, jax.grad(lambda x: (eraser(x) ** 2).sum())(FEATURES), atol=1e-4)


def test_a_module_that_was_rounded_with_its_model_says_so():
    module = tcr.erasers.leace(FEATURES, CONCEPT).to_torch().bfloat16()
    with pytest.raises(AssertionError, match="after casting"):
        module(torch.tensor(FEATURES).bfloat16())


def test_an_operation_without_a_translation_is_named():
    with pytest.raises(ValueError, match=r"JAX's 'cumsum'"):
        make_eraser("custom", [Rowwise(lambda row: jnp.cumsum(row), 4)]).to_torch()


def test_an_encoder_ends_in_the_eraser(tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [f"{who} is {age} years old." for who in ("He", "She") for age in range(100)]
    stock, gender, old = SentenceTransformer(name), np.arange(200) // 100, np.arange(200) % 100 > 49
    rows = stock.encode(texts)
    network = tcr.mlp(384, hidden=(8, 8), residual=True, key=KEY)
    network = jax.tree.map(lambda leaf: leaf + 0.05, network)
    first = make_eraser("custom", [network, tcr.mlp(384, 16, key=KEY)])
    eraser = first.followed_by(tcr.erasers.leace(first(rows), gender))
    few = tcr.erasers.pca(rows, 4)
    coded = {own: fit(own, few(rows), gender, task=old) for own in ("cells", "blur")}
    erasers = {"encoder": eraser} | {own: few.followed_by(coded[own]) for own in coded}
    given = {"features": rows[:4], "texts": texts[:4], "with_secret": True}
    for own, model in zip(erasers, (stock, stock, name), strict=True):
        tcr.models.export(erasers[own], tmp_path / own, "sentence-transformers", model, **given)
    np.savez(tmp_path / "edited.npz", **{own: erasers[own](rows) for own in erasers})
    program = f"""{ALONE}
from sentence_transformers import SentenceTransformer
SentenceTransformer("blur", trust_remote_code=True).save("blur/again", create_model_card=False)
for name, edited in np.load("edited.npz").items():
    folder = name.replace("blur", "blur/again")
    model = SentenceTransformer(folder, trust_remote_code=name != "encoder")
    found = model.encode({texts})
    np.testing.assert_allclose(found, edited, atol=1e-4, err_msg=name)
    assert model.get_embedding_dimension() == edited.shape[1]
    padded = model.encode([*{texts[:20]}, "A longer text pads all the others in its batch."])
    assert model.similarity_pairwise(padded[:20], found[:20]).min() > 0.9999, name
assert model.bfloat16()[-1].array_0.dtype == torch.float32
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
    with pytest.raises(ValueError, match="folder that exists"):
        tcr.models.export(eraser, tmp_path / "encoder", "sentence-transformers", name, **given)
    assert {path.name for path in tmp_path.iterdir()} == {*erasers, "edited.npz"}
    assert len(stock) == 3
