"""Principal components, as a first stage for other erasers."""

from typing import Any

from tcrjax.core import check_count, closed_form, stop_gradient, xp
from tcrjax.editing import Affine, Scale
from tcrjax.frames import takes_frames
from tcrjax.numerics import Moments, check_alone, moments, principal_axes

from ._eraser import Eraser, make_eraser


@takes_frames
def pca(features: Any, components: int, *, weights: Any = None) -> Eraser:
    """The map to the leading principal components, centred and not whitened. It has no gradient.

    Args:
        features: an array of shape (..., d), which may be memory-mapped, or `Moments`.
        components: the width of the output.
        weights: one per row.

    >>> reduce = tcr.erasers.pca(features, 3)
    >>> reduce.followed_by(tcr.erasers.leace(reduce(features), concept))(features).shape
    (200, 3)
    """
    check_count(components, "components")
    if isinstance(features, Moments):
        check_alone(weights=weights)
    else:
        features = moments(features, weights=weights)
    if components > len(features.covariance):
        raise ValueError(
            f"`components` is {components}, but the features have {len(features.covariance)} "
            "columns. Ask for no more than that."
        )
    return _fit(features, int(components))


@closed_form
def _fit(summary: Moments, components: int) -> Eraser:
    mean, covariance = stop_gradient((summary.mean, summary.covariance))
    basis = principal_axes(covariance)[1][:, :components]
    stages = Scale(mean, xp.ones_like(mean)), Affine(basis, xp.zeros_like(basis[0]))
    return make_eraser("pca", stages, components=components)
