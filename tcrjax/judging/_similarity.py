"""How alike two representations of the same rows are."""

from typing import Any

from jaxtyping import Array, Float

from tcrjax.core import (
    Concept,
    Concepts,
    Layout,
    Sample,
    as_features,
    as_rows,
    as_weights,
    centre,
    centred,
    check_aligned,
    check_finite,
    closed_form,
    gram_rows,
    safe_divide,
    safe_sqrt,
    shares,
    widen,
    xp,
)
from tcrjax.datasets import Splits, split_sample
from tcrjax.frames import from_frame
from tcrjax.numerics import least_squares, resolved_alike


def linear_cka(first: Any, second: Any, *, weights: Any = None) -> Float[Array, ""]:
    """Linear centred kernel alignment, from 0 to 1. Rotating or rescaling either leaves it at 1.

    >>> round(float(tcr.evaluation.linear_cka(features, 3 * features[:, ::-1])), 4)
    1.0
    """
    first, second, weights = _same_rows({"first": first, "second": second}, weights)
    return _alignment(first, second, weights.ravel())


def retained(features: Any, original: Any, *, split: Any, weights: Any = None) -> Float[Array, ""]:
    """The share of the variance of `original` that a linear map recovers from `features`.

    The map is fitted on train rows and judged on test rows. Columns count by their variance.

    >>> round(float(tcr.evaluation.retained(2 * features[:, ::-1], features, split=split)), 4)
    1.0
    """
    check_aligned(features=features, split=split)
    features, original, weights = _same_rows({"features": features, "original": original}, weights)
    rows, width = features.shape[:-1], original.shape[-1]
    targets = Concepts(as_rows(original), None, Layout([Concept("", width, None)]))
    sample = Sample(as_rows(features), targets, weights.ravel())
    return _retained(Splits(*resolved_alike(split_sample(sample, split, rows))))


def _same_rows(pair: dict[str, Any], weights: Any) -> tuple[Any, Any, Any]:
    check_aligned(**pair, weights=weights)
    first, second = (
        as_features(centred(from_frame(value)[0], name)[0], name) for name, value in pair.items()
    )
    if first.shape[:-1] != second.shape[:-1]:
        raise ValueError(
            f"`{'` and `'.join(pair)}` must hold the same rows, but have shapes {first.shape} and "
            f"{second.shape}."
        )
    weights = as_weights(weights, first.shape[:-1])
    for name, value in zip(pair, (first, second), strict=True):
        check_finite(value, name, weights != 0)
    return first, second, weights


@closed_form
def _retained(splits: Splits) -> Float[Array, ""]:
    train, _, test = splits.clean()
    slopes = least_squares(*train.gram_pair())
    inputs, targets = (
        own - centre(fitted, train.weights)[1][None]
        for own, fitted in [
            (test.features, train.features),
            (test.concepts.columns, train.concepts.columns),
        ]
    )
    errors = shares(test.weights) @ ((targets - inputs @ slopes) ** 2).sum(axis=1)
    return 1 - errors / (gram_rows(test.concepts.columns, test.weights) ** 2).sum()


@closed_form
def _alignment(first: Array, second: Array, weights: Float[Array, "n"]) -> Float[Array, ""]:
    def normalised(features: Array) -> Array:
        rows = xp.where(weights[:, None] == 0, 0, widen(features).reshape(len(weights), -1))
        rows = gram_rows(rows, weights.astype(rows.dtype))
        return safe_divide(rows, safe_sqrt((rows**2).sum()))

    a, b = normalised(first), normalised(second)
    own = safe_sqrt(((a.T @ a) ** 2).sum() * ((b.T @ b) ** 2).sum())
    return safe_divide(((a.T @ b) ** 2).sum(), own)
