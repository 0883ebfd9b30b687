"""Least squares of concepts on features, and the LEACE map that follows from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from tcrjax.core import precise, safe_divide, safe_sqrt

from ._psd import cross_product, gram, predictions, solve_psd


def least_squares(
    features: Float[Array, "n d"], targets: Float[Array, "n m"]
) -> Float[Array, "d m"]:
    """Minimum-norm coefficients for `gram_rows`. The gradient costs n·d·m, not n·d²."""
    covariance = gram(jax.lax.stop_gradient(features))
    return solve_psd(
        covariance,
        cross_product(features, targets),
        lambda block: cross_product(features, predictions(features, block)),
    )


def ridge_regression(
    features: Float[Array, "n d"], targets: Float[Array, "n m"], penalty: ArrayLike
) -> Float[Array, "d m"]:
    """`least_squares` with a cost of `penalty` times the squared coefficients."""
    identity = jnp.eye(features.shape[1], dtype=features.dtype)
    return solve_psd(gram(features) + penalty * identity, cross_product(features, targets))


@jax.custom_jvp
def explained_covariance(
    features: Float[Array, "n d"], targets: Float[Array, "n m"]
) -> Float[Array, "m m"]:
    """`Gᵀ Σ⁺ G`, the covariance of the least-squares predictions, from `gram_rows`."""
    return _explained(predictions(features, least_squares(features, targets)), targets)


def _explained(fitted: Float[Array, "n m"], targets: Float[Array, "n m"]) -> Float[Array, "m m"]:
    # This form is stationary in the coefficients, so their rounding error enters only squared.
    half = fitted.T @ (targets - fitted / 2)
    return half + half.T


@explained_covariance.defjvp
@precise
def _explained_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (features, targets), (d_features, d_targets) = primals, tangents
    coefficients = least_squares(features, targets)
    fitted = predictions(features, coefficients)
    half = (targets - fitted).T @ predictions(d_features, coefficients) + fitted.T @ d_targets
    return _explained(fitted, targets), half + half.T


def above_rounding(explained: Float[Array, "m"], variance: Float[Array, "m"]) -> Bool[Array, "m"]:
    """Whether explained variance is more than rounding leaves of none. True for NaN."""
    return ~(explained <= (100 * jnp.finfo(explained.dtype).eps) ** 2 * variance)


class Regression(NamedTuple):
    """What LEACE needs to know of features and concept columns."""

    cross: Float[Array, "d m"]
    coefficients: Float[Array, "d m"]
    feature_variance: Float[Array, "d"]
    concept_variance: Float[Array, "m"]

    def select(self, columns: Array) -> "Regression":
        return Regression(
            self.cross[:, columns],
            self.coefficients[:, columns],
            self.feature_variance,
            self.concept_variance[columns],
        )


def regress(features: Float[Array, "n d"], targets: Float[Array, "n m"]) -> Regression:
    """The regression of `gram_rows`."""
    return Regression(
        cross_product(features, targets),
        least_squares(features, targets),
        (features**2).sum(axis=0),
        (targets**2).sum(axis=0),
    )


def surviving_columns(
    read: Float[Array, "d m"], write: Float[Array, "m d"], variance: Float[Array, "d"]
) -> Bool[Array, "d"]:
    """The columns of which a projection leaves more than rounding error.

    The rest must be set to their mean: that error follows the concept, and a probe that
    standardises its input would read the concept from it.
    """
    spread = safe_sqrt(variance)
    projection = jnp.eye(len(read), dtype=read.dtype) - read @ write
    remainder = jnp.abs(projection * spread[:, None]).max(axis=0)
    return ~(remainder < 500 * jnp.finfo(read.dtype).eps * spread)


class Removal(NamedTuple):
    """The map `x - x @ read @ write` of centred rows, with 0 in columns that do not survive."""

    read: Float[Array, "d m"]
    write: Float[Array, "m d"]
    survives: Bool[Array, "d"]

    def __call__(self, centred: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return jnp.where(self.survives[None], centred - centred @ self.read @ self.write, 0)


def leace_removal(fit: Regression) -> Removal:
    """LEACE, for centred rows."""
    explained = (fit.cross * fit.coefficients).sum(axis=0)
    encoded = above_rounding(explained, fit.concept_variance)
    # The map does not depend on the columns' lengths, so they are normalised without a gradient.
    unit = jax.lax.stop_gradient(safe_divide(1, safe_sqrt(jnp.where(encoded, explained, 0))))
    cross, read = fit.cross * unit[None], fit.coefficients * unit[None]
    write = solve_psd(cross.T @ read, cross.T)
    return Removal(read, write, surviving_columns(read, write, fit.feature_variance))
