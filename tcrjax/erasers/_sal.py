"""Mean projection, which is SAL at full rank (Shao et al., 2023)."""

from typing import Any

from tcrjax.core import Sample, as_sample, centre, closed_form, on_host, xp
from tcrjax.editing import Projection
from tcrjax.numerics import Regression, leace_removal

from ._catalogue import catalogued
from ._eraser import Eraser, make_eraser
from ._rows import isotropic


@catalogued(
    "sal",
    guarantee="LEACE's linear guard, by an orthogonal projection. The edit is larger than LEACE's.",
    linear=True,
)
def sal(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
) -> Eraser:
    """Project out the differences of the class means, or any concept's covariance with the rows.

    The fit is closed-form and differentiable. It depends on the columns' relative units.

    Args:
        features, concept, weights: as for `leace`.
        task, key, validation: not used.

    >>> eraser = tcr.erasers.sal(features, concept)
    >>> float(tcr.describe(eraser(features), concept).scores[0])
    0.0
    """
    return _fit(as_sample(features, concept, weights, "concept"))


@closed_form
def _fit(sample: Sample) -> Eraser:
    if on_host():  # one product, which is cheap in float64 too
        sample = sample.with_features(sample.features.astype(float))
    sample = sample.clean().pooled()
    rows, labels = isotropic(sample).gram_pair()
    cross, mean = rows.T @ labels, centre(sample.features, sample.weights)[1]
    # This is LEACE for features that are taken to be white already.
    white = Regression(cross, cross, xp.ones_like(mean), (labels**2).sum(axis=0))
    read, write, survives = leace_removal(white)
    stage = Projection(mean, read, write, survives.astype(mean.dtype))
    return make_eraser("sal", [stage.keeping_digits()])
