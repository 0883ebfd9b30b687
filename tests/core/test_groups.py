import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tcrjax.core import in_groups

ROWS = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")


def work(scale, key=None):
    shift = 0 if key is None else jax.random.uniform(key)
    return {"sines": jnp.sin(scale * ROWS + shift), "sum": ROWS.sum()}


def grouped(*arguments):
    return in_groups(lambda: work(*arguments), 4)


@pytest.mark.parametrize("count", [0, 1, 7, 12])
def test_any_batch_gives_what_vmap_gives(count):
    arguments = jnp.arange(count) / 3, jax.random.split(jax.random.key(0), count)
    found, expected = (jax.vmap(function)(*arguments) for function in (grouped, work))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6, strict=True), found, expected)


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="only a lone CPU takes groups"
)
def test_a_group_is_the_largest_that_divides_the_batch():
    program = str(jax.make_jaxpr(jax.vmap(grouped))(jnp.arange(15.0)))
    assert "f32[3,5,3] = sin" in program and "f32[15,5,3] = sin" not in program


def test_derivatives_inside_and_outside_nested_maps():
    def total(scale):
        return grouped(scale, jax.random.key(0))["sines"].sum()

    scales = np.arange(12, dtype="f4").reshape(2, 6) / 5
    angles = scales[..., None, None] * ROWS + jax.random.uniform(jax.random.key(0))
    expected = (ROWS * np.cos(angles)).sum(axis=(2, 3))
    assert_allclose(jax.vmap(jax.vmap(jax.grad(total)))(scales), expected, atol=1e-5)
    outside = jax.grad(lambda s: jax.jit(jax.vmap(jax.vmap(total)))(s).sum())
    assert_allclose(outside(scales), expected, atol=1e-5)


def test_a_mean_over_the_mapped_axis_sees_the_whole_batch():
    def centred(value):
        return in_groups(lambda: value - jax.lax.pmean(value, "seeds"), 4)

    assert_allclose(jax.vmap(centred, axis_name="seeds")(jnp.arange(12.0)), np.arange(12) - 5.5)
