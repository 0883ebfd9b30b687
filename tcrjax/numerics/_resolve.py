"""Get a closed form right where float32 cannot resolve the rows, or say that it was not."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike

from tcrjax.core import Sample, Status, closed_form, fits_host, hosted, is_traced, to_jax, warn

from ._moments import Moments, sample_moments
from ._psd import whitener
from ._regression import LARGE_ROUNDING_ERROR, SMALL_ROUNDING_ERROR
from ._streaming import on_disk, summarise

T = TypeVar("T")

SMALLEST_VARIANCE = 1e-36
NOTABLE, CHANCE = 0.05, 25  # a squared correlation, and what is added to it for one over the rows


def from_rows(solve: Callable[[Moments], tuple[T, ArrayLike]], features: Any, labels: Sample) -> T:
    """What `solve` makes of the moments of checked rows. It also gives its rounding error.

    Sums in float32 take half the time, and are repeated in float64 only if that is large.
    """
    summary = summarise(features, labels, exact=on_disk(features), checked=True)
    result, rounding_error = solve(summary)
    if is_traced(rounding_error, features) or on_disk(features):
        return result
    if not getattr(features, "is_fully_addressable", True):  # other processes hold some rows
        return result
    if np.asarray(rounding_error) > SMALL_ROUNDING_ERROR or _underflows(summary, features):
        again = hosted(lambda rows, own: solve(summarise(rows, own, checked=True))[0])
        result = to_jax(again(features, labels))
    return result


def resolved(sample: Sample, rounding_error: float = SMALL_ROUNDING_ERROR) -> Sample:
    """The sample, whitened in float64 if float32 would give its regression this large an error."""
    return resolved_alike([sample], rounding_error)[0]


def resolved_alike(
    samples: Sequence[Sample], rounding_error: float = LARGE_ROUNDING_ERROR
) -> Sequence[Sample]:
    """The first sample `resolved`, and the others in its coordinates. If all is well, `samples`."""
    if not fits_host(samples):
        return samples
    rough = sample_moments(samples[0])
    imprecise = float(_rounding_error(rough)) > rounding_error
    if not (imprecise or _underflows(rough, samples[0].features)):
        return samples
    summary = sample_moments(samples[0], exact=True)
    return [_whitened(sample, summary) for sample in samples]


def _underflows(summary: Moments, features: Any) -> bool:
    """Whether a column that is too small to square in float32 says much of a concept.

    One that does not is left unread, as befits a dead unit, though LEACE still edits it.
    """
    cross, variance = np.asarray(summary.cross, float), np.asarray(summary.covariance).diagonal()
    if not (tiny := np.flatnonzero((variance < SMALLEST_VARIANCE) & cross.any(axis=1))).size:
        return False
    columns = np.asarray(features)[..., tiny].reshape(-1, len(tiny)).astype(float)
    totals = np.outer(np.nanvar(columns, axis=0), summary.concept_variance)
    return bool((cross[tiny] ** 2 > (NOTABLE + CHANCE / len(columns)) * totals).any())


@closed_form
def _rounding_error(summary: Moments) -> Any:
    return summary.regression().rounding_error


@hosted
def _whitened(sample: Sample, summary: Moments) -> Sample:
    root = whitener(summary.covariance, summary.noise())
    rows = (sample.features - summary.mean[None]) @ root
    return sample.with_features(rows.astype(jax.dtypes.canonicalize_dtype(rows.dtype)))


def warn_if_imprecise(result: T) -> T:
    status = getattr(result, "status")  # noqa: B009
    if not is_traced(status) and np.any(np.asarray(status) == Status.IMPRECISE):
        warn(
            "Precision was lost: part of the concept lies in a direction whose variance is too "
            "small beside the largest for float32, so this result may miss it. Outlying rows, such "
            "as a language model's first token, often cause this. Give them weight 0, or turn on "
            "`jax_enable_x64` and pass float64. If this ran under `jit` or on an accelerator, it "
            "may be enough to run it on a CPU outside `jit`, where sums are made in float64."
        )
    return result
