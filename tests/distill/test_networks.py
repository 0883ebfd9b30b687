import copy
import functools
import pickle
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax import distill
from tcrjax.distill._layers import layers_of, split_trained
from tcrjax.distill._methods import Extras, Objective
from tcrjax.distill._networks import forward
from tcrjax.distill._settings import PRESETS
from tcrjax.distill._training import initial_state, train_step

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 10, 10, 3), np.uint8)


@functools.cache
def shapes(name):
    return jax.eval_shape(functools.partial(distill.network, name), key=KEY)


@pytest.fixture
def build():
    from tests.distill.torch_networks import build

    return build


@pytest.mark.parametrize(
    ("name", "count"),
    [("resnet8x4", 1_233_540), ("resnet32x4", 7_433_860), ("shufflenetv2", 1_355_528)],
)
def test_parameter_counts_are_the_papers(name, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(split_trained(shapes(name))[0])) == count


@pytest.mark.parametrize("name", ["resnet32x4", "shufflenetv2"])
@pytest.mark.pytorch
def test_a_checkpoint_gives_pytorchs_logits(name, build, tmp_path):
    import torch

    model = build(name)
    # Without running statistics of real activations, a deep network forgets its input.
    torch.optim.swa_utils.update_bn([torch.as_tensor(IMAGES)], model)
    model.eval()
    torch.save({"epoch": 240, "model": model.state_dict()}, tmp_path / "teacher.pth")
    network = distill.load_torch(tmp_path / "teacher.pth", shapes(name))
    wanted = model(IMAGES).detach().numpy()
    tolerance = 1e-3 * np.abs(wanted).max()
    assert_allclose(forward(network, IMAGES).logits, wanted, atol=tolerance)
    assert wanted.std(axis=0).mean() > 30 * tolerance  # the images matter


@pytest.mark.pytorch
def test_training_follows_pytorchs_sgd_and_running_statistics(build):
    import torch

    model, labels = build("resnet8x4"), np.arange(len(IMAGES))
    network = distill.load_torch(copy.deepcopy(model.state_dict()), shapes("resnet8x4"))
    state = jax.jit(initial_state)(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        wanted = torch.nn.functional.cross_entropy(model(IMAGES), torch.as_tensor(labels))
        wanted.backward()
        optimizer.step()
        state, value = train_step(state, Objective("student"), IMAGES, labels, None, 0.01, 0.1)
        assert_allclose(value, wanted.item(), rtol=1e-4)
    trained = distill.load_torch(model.state_dict(), network)
    for own, theirs, start in zip(
        *map(jax.tree.leaves, (state.network, trained, network)), strict=True
    ):
        own, theirs, start = map(np.asarray, (own, theirs, start))
        assert np.linalg.norm(own - theirs) < 0.01 * np.linalg.norm(theirs - start)


class Payload:
    """Any class that PyTorch's safe loader does not know."""


@pytest.mark.pytorch
def test_checkpoints_that_do_not_fit_are_refused(build, tmp_path):
    import torch

    state, like = build("resnet8x4").state_dict(), shapes("resnet8x4")
    path = tmp_path / "teacher.pth"
    for content, message in [
        (state | {"extra": torch.ones(1)}, "'extra', which the network lacks"),
        (state | {"fc.bias": torch.ones(10)}, r"'fc.bias' of shape \(10,\), not \(100,\)"),
        (state | {"fc.bias": "text"}, "'fc.bias' of shape"),
        ({"model": state, "options": Payload()}, "pickled objects are never loaded"),
        ([1, 2], "holds no state dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            distill.load_torch(path, like)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="is damaged"):
        distill.load_torch(path, like)


@pytest.mark.pytorch
@pytest.mark.parametrize("numpy_core", [b"numpy._core", b"numpy.core"])
def test_repdistillers_own_checkpoint_loads(build, tmp_path, numpy_core):
    """In PyTorch's old layout, with a learning rate that NumPy 2 or NumPy 1 pickled."""
    import torch

    model, like, path = build("resnet8x4"), shapes("resnet8x4"), tmp_path / "ckpt_epoch_240.pth"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * 0.1 ** np.int64(3), momentum=0.9)
    saved = {"epoch": np.int64(240), "model": model.state_dict(), "accuracy": torch.tensor(79.4)}
    saved["optimizer"] = optimizer.state_dict()
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", numpy_core))
    loaded = distill.load_torch(path, like)
    assert_allclose(loaded.classifier.matrix.T, model.state_dict()["fc.weight"])
    with pytest.raises(pickle.UnpicklingError):  # the allowance has ended
        torch.load(path, weights_only=True)
    torch.save(saved | {"epoch": np.array([None])}, path)
    with pytest.raises(ValueError, match="pickled objects are never loaded"):
        distill.load_torch(path, like)


def test_kernels_start_with_variance_two_over_fan_out():
    for layer in layers_of(distill.network("small-student", key=KEY)):
        size, _, _, outputs = layer.kernel.shape
        assert_allclose(np.var(np.asarray(layer.kernel)), 2 / (size**2 * outputs), rtol=0.2)
    with pytest.raises(ValueError, match="Use one of: resnet8x4"):
        distill.network("resnet50", key=KEY)


def test_the_papers_training_step_lowers_for_cuda_and_tpu():
    paper = PRESETS["paper"]
    images = np.zeros((paper.batch, 32, 32, 3), np.uint8)
    count = paper.concepts[0]

    def step(student, teacher, images, labels, described, codes):
        state = initial_state(student, Extras(bank=tcr.transfer.init_bank(paper.bank, 256, count)))
        objective = Objective("tcr", 1, described, codes)
        return train_step(state, objective, images, labels, teacher(images), 1, 1)

    codes = np.zeros((paper.batch, count), np.float32)
    described = jax.eval_shape(tcr.describe, codes[:, :2], codes)
    inputs = shapes(paper.student), shapes(paper.teacher), images, np.arange(paper.batch)
    exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(
        *inputs, described, codes
    )
    text = exported.mlir_module()
    assert exported.platforms == ("cuda", "tpu") and "callback" not in text
    # The bank's covariance is pinned to full precision, though the networks' products are not.
    products = re.findall(r"stablehlo\.dot_general.*-> tensor<256x256xf32>", text)
    assert products and all("HIGHEST" in line for line in products)
