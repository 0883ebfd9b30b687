"""Mean projection, which is SAL at full rank (Shao et al., 2023)."""

from typing import Any

from tcrjax.core import (
    Sample,
    as_sample,
    centre,
    closed_form,
    gram_rows,
    on_host,
    safe_divide,
    safe_sqrt,
    shares,
    xp,
)
from tcrjax.editing import Projection
from tcrjax.numerics import Regression, leace_removal

from ._catalogue import catalogued
from ._eraser import Eraser, make_eraser
from ._rows import typical_spread

ROWS_AT_ONCE = 2048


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
    sample = sample.clean().pooled()
    centred, mean = centre(sample.features, sample.weights)
    labels = gram_rows(sample.concepts.columns, sample.weights)
    targets = labels * safe_sqrt(shares(sample.weights))[:, None]
    cross = _in_float64(sample.features, mean, targets) if on_host() else centred.T @ targets
    cross = safe_divide(cross, typical_spread(centred, sample.weights).astype(cross.dtype))
    # This is LEACE for features that are taken to be white already.
    white = Regression(cross, cross, xp.ones_like(mean), (labels**2).sum(axis=0))
    read, write, survives = leace_removal(white)
    stage = Projection(mean, read, write, survives.astype(mean.dtype))
    return make_eraser("sal", [stage.with_rest()])


def _in_float64(rows: Any, mean: Any, targets: Any) -> Any:
    """`(rows - mean)ᵀ targets`, a run of rows at a time."""
    runs = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(rows), ROWS_AT_ONCE))
    return sum((rows[run].astype(float) - mean[None]).T @ targets[run] for run in runs)
