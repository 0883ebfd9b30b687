import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.erasers import leace
from tests.oracles import directional_slope, leace_map, logistic_gain
from tests.rows import ERASED, C, X, correlated, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
KINDS = three_classes(FEATURES)


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        (lambda x: x, 1e-5),
        (lambda x: x + 100_000, 0.02),
        (lambda x: x * [1e-6, 1], 1e-5),
        (lambda x: np.column_stack([x, x.sum(1), x[:, 0], np.full(6, 7)]), 1e-4),
    ],
)
def test_the_worked_example(change, tolerance):
    assert_allclose(leace(change(X), C)(change(X)), change(ERASED), atol=tolerance, rtol=0)


@pytest.mark.pytorch
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_pytorch_tensor_multiplies_the_matrix(dtype):
    import torch

    eraser, rows = tcr.erasers.leace(X, C), torch.tensor(X.astype(dtype), requires_grad=True)
    edited = rows @ eraser.matrix + eraser.bias
    assert edited.dtype == rows.dtype
    assert_allclose(edited.detach(), ERASED, atol=1e-5)
    edited.sum().backward()
    assert_allclose(rows.grad[0], eraser.matrix.sum(1), atol=1e-6)


def test_no_linear_probe_beats_a_constant_and_the_edit_is_the_least():
    erased = leace(FEATURES, {"concept": CONCEPT, "kind": KINDS})(FEATURES)
    for classes in (CONCEPT, KINDS):
        assert logistic_gain(erased, classes, C=100) < 1e-6
        assert logistic_gain(FEATURES, classes, C=100) > 0.2
    expected = leace_map(FEATURES, np.column_stack([CONCEPT, np.eye(3)[KINDS]]))(FEATURES)
    assert_allclose(erased, expected, atol=1e-4)


def test_fewer_rows_than_columns_follow_the_pseudoinverse_on_new_rows():
    rows, new = np.random.default_rng(0).normal(size=(2, 6, 20)) * np.linspace(1, 5, 20)
    assert_allclose(leace(rows, C)(new), leace_map(rows, C)(new), atol=1e-3)


def test_nothing_to_erase_is_the_identity():
    assert leace(np.tile([3.0, -2], (6, 1)), C)([4, 4]).tolist() == [4, 4]
    assert (leace(X, 0 * C)(X) == X).all()
    once = leace(FEATURES, CONCEPT)(FEATURES)
    assert (leace(once, CONCEPT)(once) == once).all()


def test_a_tiny_concept_is_erased_like_any_other():
    assert_allclose(leace(X, C * 1e-6)(X), ERASED, atol=1e-5)


def test_a_column_that_is_the_concept_leaves_no_trace_in_rounding():
    features = np.column_stack([0.3 * CONCEPT, FEATURES[:, 1:]])
    erased = np.asarray(leace(features, CONCEPT)(features))
    assert np.ptp(erased[:, 0]) == 0
    assert logistic_gain(erased, CONCEPT, C=100) < 1e-6


def test_ignored_rows_are_left_out_of_the_fit_and_still_edited():
    known = np.arange(200) % 3 > 0
    partial = tcr.labels(np.where(known, CONCEPT, -100), ignore=-100)
    expected = leace_map(FEATURES[known], CONCEPT[known])(FEATURES)
    assert_allclose(leace(FEATURES, partial)(FEATURES), expected, atol=1e-4)
    erased = leace(FEATURES, {"concept": partial, "task": TASK})(FEATURES)
    assert logistic_gain(erased[known], CONCEPT[known], C=100) < 1e-6
    assert logistic_gain(erased, TASK, C=100) < 1e-6


def test_gradient_through_the_fit_equals_finite_differences():
    direction, weights = np.random.default_rng(0).normal(size=(2, 200, 4))
    gradient = jax.jit(jax.grad(lambda x: (leace(x, KINDS)(x) * weights).sum()))(FEATURES)
    expected = directional_slope(
        lambda x: (leace_map(x, np.eye(3)[KINDS])(x) * weights).sum(), FEATURES, direction
    )
    assert_allclose(np.vdot(gradient, direction), expected, rtol=1e-3)


def test_types_shapes_and_refusals_when_applied():
    eraser = leace(X, C)
    tokens = eraser(jnp.asarray(X, jnp.bfloat16).reshape(2, 3, 2))
    assert tokens.dtype == jnp.float32
    assert_allclose(tokens.reshape(6, 2).astype("f4"), ERASED, atol=0.02)
    with pytest.raises(ValueError, match="fitted on 2 columns"):
        eraser(FEATURES)
    with pytest.raises(ValueError, match="row 1"):
        eraser([[0, 0], [np.nan, 0]])


def test_traced_nan_gives_nan_and_a_status():
    eraser = jax.jit(lambda x: leace(x, C))(np.where(X == 3, np.nan, X))
    assert eraser.status == tcr.Status.NON_FINITE and np.isnan(eraser(X)).all()
