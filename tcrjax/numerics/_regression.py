"""Least squares of concepts on features, and the rounding error in it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Bool, Float

from tcrjax.core import centre, epsilon, gram_rows, precise, safe_divide, stop_gradient, xp

from ._psd import cross_product, gram, predictions, rank_of, rounding_variance, solve_psd, whitener

# Shares of a concept's variance that rounding may have cost. Above the first, rows that are at hand
# are summed again in float64. Above the second, a result's status is `IMPRECISE`.
SMALL_ROUNDING_ERROR, LARGE_ROUNDING_ERROR = 1e-4, 1e-2

# The `rounding_variance` of each target, and the rank of the features.
Diagnosis = tuple[Float[Array, "m"], Float[Array, ""]]


def least_squares(
    features: Float[Array, "n d"], targets: Float[Array, "n m"]
) -> Float[Array, "d m"]:
    """Minimum-norm coefficients for `gram_rows`. The gradient costs n·d·m, not n·d²."""
    return _solved(features, targets)[0]


def predicted(
    inputs: Float[Array, "n d"], targets: Float[Array, "n m"], weights: Float[Array, "n"]
) -> Float[Array, "n m"]:
    """What least squares predicts of the centred targets."""
    slopes = least_squares(gram_rows(inputs, weights), gram_rows(targets, weights))
    return centre(inputs, weights)[0] @ slopes


def _solved(
    features: Float[Array, "n d"], targets: Float[Array, "n m"]
) -> tuple[Float[Array, "d m"], Callable[[], Diagnosis]]:
    """`least_squares`, and a function that gives their `Diagnosis`."""
    covariance, cross = gram(stop_gradient(features)), cross_product(features, targets)
    root = whitener(covariance, 4 * epsilon(covariance.dtype))
    coefficients = solve_psd(
        covariance, cross, lambda block: cross_product(features, predictions(features, block)), root
    )
    return coefficients, lambda: (
        rounding_variance(covariance, root, cross),
        rank_of(root, xp.diag(covariance)),
    )


def ridge_regression(
    features: Float[Array, "n d"], targets: Float[Array, "n m"], penalty: ArrayLike
) -> Float[Array, "d m"]:
    """`least_squares` with a cost of `penalty` times the squared coefficients."""
    identity = xp.eye(features.shape[1], dtype=features.dtype)
    return solve_psd(gram(features) + penalty * identity, cross_product(features, targets))


@jax.custom_jvp
def explained_covariance(
    features: Float[Array, "n d"], targets: Float[Array, "n m"]
) -> tuple[Float[Array, "m m"], Diagnosis]:
    """`Gᵀ Σ⁺ G`, the covariance of the predictions from `gram_rows`, and its `Diagnosis`."""
    coefficients, diagnose = _solved(features, targets)
    return _explained(predictions(features, coefficients), targets), diagnose()


def _explained(fitted: Float[Array, "n m"], targets: Float[Array, "n m"]) -> Float[Array, "m m"]:
    # This form is stationary in the coefficients, so their rounding error enters only squared.
    half = fitted.T @ (targets - fitted / 2)
    return half + half.T


@explained_covariance.defjvp
@precise
def _explained_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Diagnosis], tuple[Array, Diagnosis]]:
    (features, targets), (d_features, d_targets) = primals, tangents
    coefficients, diagnose = _solved(features, targets)
    fitted = predictions(features, coefficients)
    half = (targets - fitted).T @ predictions(d_features, coefficients) + fitted.T @ d_targets
    found = diagnose()
    return (_explained(fitted, targets), found), (half + half.T, jax.tree.map(xp.zeros_like, found))


def above_rounding(explained: Float[Array, "m"], variance: Float[Array, "m"]) -> Bool[Array, "m"]:
    """Whether explained variance is more than rounding leaves of none. True for NaN."""
    return ~(explained <= (100 * epsilon(explained.dtype)) ** 2 * variance)


def rounding_error_of(
    uncertain: Float[Array, "m"], variance: Float[Array, "m"]
) -> Float[Array, ""]:
    """The largest share of a concept column's variance that rounding may have cost."""
    return stop_gradient(safe_divide(uncertain, variance)).max(initial=0)


class Regression(NamedTuple):
    """What LEACE needs to know of features and concept columns."""

    cross: Float[Array, "d m"]
    coefficients: Float[Array, "d m"]
    feature_variance: Float[Array, "d"]
    concept_variance: Float[Array, "m"]
    rounding_error: Float[Array, ""] | float = 0.0  # see `rounding_error_of`
    rank: Float[Array, ""] | None = None  # of the features, if it is known

    def select(self, columns: Array) -> "Regression":
        return Regression(
            self.cross[:, columns],
            self.coefficients[:, columns],
            self.feature_variance,
            self.concept_variance[columns],
            self.rounding_error,
        )


def regress(features: Float[Array, "n d"], targets: Float[Array, "n m"]) -> Regression:
    """The regression of `gram_rows`."""
    coefficients, diagnose = _solved(features, targets)
    variance = (targets**2).sum(axis=0)
    cross, error = cross_product(features, targets), rounding_error_of(diagnose()[0], variance)
    return Regression(cross, coefficients, (features**2).sum(axis=0), variance, error)
