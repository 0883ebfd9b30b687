"""The LEACE map of a regression, and its regularised forms.

A projection along the cross-covariance guards exactly, whatever it reads. Shrinkage and a cap on
the norm change only what it reads, to make it safe on rows unlike those that it was fitted on.
"""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from tcrjax.core import epsilon, in_turn, safe_divide, safe_sqrt, stop_gradient, xp

from ._moments import Moments
from ._psd import solve_psd, value_noise, whitener
from ._regression import Regression, above_rounding


def surviving_columns(
    read: Float[Array, "d m"], write: Float[Array, "m d"], variance: Float[Array, "d"]
) -> Bool[Array, "d"]:
    """The columns of which a projection leaves more than rounding error.

    The rest must be set to their mean: that error follows the concept, and a probe that
    standardises its input would read the concept from it.
    """
    spread = safe_sqrt(variance)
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


def regularised_removal(
    moments: Moments, fit: Regression, shrinkage: Any = None, max_norm: Any = None
) -> Removal:
    """`leace_removal` with the options of `leace`, each `None` if it is not used."""
    # Which directions go is decided by the true covariance, as without the options.
    cross, read = unit_columns(fit)
    mixing = whitener(cross.T @ read, 4 * epsilon(read.dtype))
    cross, read = cross @ mixing, read @ mixing
    rank = xp.round((cross * read).sum())
    if shrinkage is not None:
        metric = _shrunk(moments, shrinkage)
        read = solve_psd(metric, cross, root=whitener(metric, value_noise(metric, moments.mean)))
    write = solve_psd(cross.T @ read, cross.T)
    if max_norm is not None:
        read, write = _capped(*stop_gradient((cross, read, write, rank, max_norm)))
    # As in plain LEACE, what is read has variance 1 on the fitting rows.
    spread = stop_gradient(safe_sqrt((read * (moments.covariance @ read)).sum(axis=0)))
    read, write = read * safe_divide(1, spread)[None], write * spread[:, None]
    return Removal(read, write, surviving_columns(read, write, fit.feature_variance))


def _shrunk(moments: Moments, shrinkage: Any) -> Float[Array, "d d"]:
    covariance = moments.covariance
    if shrinkage.dtype == bool:  # the share with the least squared error (Bodnar et al., 2014)
        unit = safe_divide(covariance, xp.trace(covariance))
        shrinkage = shrinkage * shrinkage_share(unit, 1 / moments.count)
    return shrunk(covariance, shrinkage.astype(covariance.dtype))


def shrunk(covariance: Float[Array, "d d"], share: Any) -> Float[Array, "d d"]:
    """The covariance, moved this share of the way to the multiple of I that has its trace."""
    sphere = xp.diag(covariance).mean() * xp.eye(len(covariance), dtype=covariance.dtype)
    return (1 - share) * covariance + share * sphere


def shrinkage_share(covariance: Float[Array, "d d"], error: Float[Array, ""]) -> Float[Array, ""]:
    """The share of the squared distance to that multiple of I that is `error`."""
    return xp.clip(safe_divide(error, ((covariance - shrunk(covariance, 1)) ** 2).sum()), 0, 1)


def _capped(
    cross: Float[Array, "d m"],
    read: Float[Array, "d m"],
    write: Float[Array, "m d"],
    rank: Float[Array, ""],
    max_norm: Any,
) -> tuple[Float[Array, "d r"], Float[Array, "r d"]]:
    """The nearest projection along `cross` whose norm is at most `max_norm`.

    It is the orthogonal projection plus a slant, with norm √(1 + s²) for the slant's largest
    singular value s. Those values are clipped.
    """
    svd = in_turn(lambda matrix: tuple(xp.linalg.svd(matrix, full_matrices=False)))
    basis = svd(cross)[0]
    basis = xp.where(xp.arange(basis.shape[1])[None] < rank, basis, 0)
    slant = read @ (write @ basis) - basis
    left, values, right = svd(slant)
    clipped = xp.minimum(values, xp.sqrt(max_norm**2 - 1).astype(values.dtype))
    slant = left * clipped[None] @ right
    # Rounding in a steep slant must not leave any of it inside the span.
    return basis + slant - basis @ (basis.T @ slant), basis.T
