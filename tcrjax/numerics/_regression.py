"""Least squares of concepts on features, and the LEACE map that follows from it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Bool, Float

from tcrjax.core import epsilon, on_host, precise, safe_divide, safe_sqrt, stop_gradient, xp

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
    cross, rounding_error = (
        cross_product(features, targets),
        rounding_error_of(diagnose()[0], variance),
    )
    return Regression(cross, coefficients, (features**2).sum(axis=0), variance, rounding_error)


def surviving_columns(
    read: Float[Array, "d m"], write: Float[Array, "m d"], variance: Float[Array, "d"]
) -> Bool[Array, "d"]:
    """The columns of which a projection leaves more than rounding error.

    The rest must be set to their mean: that error follows the concept, and a probe that
    standardises its input would read the concept from it.
    """
    spread = safe_sqrt(variance)
    # Only a diagonal entry near 0 allows that, which spares the host the whole matrix.
    kept = 1 - (read * write.T).sum(axis=1)
    if on_host() and (xp.abs(kept) > 0.01).all():
        return xp.ones(len(read), bool)
    projection = xp.eye(len(read), dtype=read.dtype) - read @ write
    remainder = xp.abs(projection * spread[:, None]).max(axis=0)
    return ~(remainder < 500 * epsilon(read.dtype) * spread)


class Removal(NamedTuple):
    """The map `x - x @ read @ write` of centred rows, with 0 in columns that do not survive."""

    read: Float[Array, "d m"]
    write: Float[Array, "m d"]
    survives: Bool[Array, "d"]

    def __call__(self, centred: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return xp.where(self.survives[None], centred - centred @ self.read @ self.write, 0)


def unit_columns(fit: Regression) -> tuple[Float[Array, "d m"], Float[Array, "d m"]]:
    """Covariances and coefficients of predictions with variance 1, or 0 if it is only rounding."""
    explained = (fit.cross * fit.coefficients).sum(axis=0)
    encoded = above_rounding(explained, fit.concept_variance)
    # The map does not depend on the columns' lengths, so they are normalised without a gradient.
    unit = stop_gradient(safe_divide(1, safe_sqrt(xp.where(encoded, explained, 0))))
    return fit.cross * unit[None], fit.coefficients * unit[None]


def leace_removal(fit: Regression) -> Removal:
    """LEACE, for centred rows."""
    cross, read = unit_columns(fit)
    write = solve_psd(cross.T @ read, cross.T)
    return Removal(read, write, surviving_columns(read, write, fit.feature_variance))
