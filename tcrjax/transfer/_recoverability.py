"""How well a linear decoder reads concepts from rows that it was not fitted on."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import (
    Sample,
    as_features,
    as_sample,
    centre,
    centred,
    check_aligned,
    closed_form,
    less,
    safe_divide,
)
from tcrjax.frames import from_frame
from tcrjax.numerics import least_squares, resolved_alike


def recoverability(
    train_features: Any,
    train_concepts: Any,
    test_features: Any,
    test_concepts: Any,
    *,
    train_weights: Any = None,
    test_weights: Any = None,
) -> Float[Array, ""]:
    """The mean over concepts of the test R² of a least-squares decoder fitted on the train rows.

    R² is taken against the train mean, and can be negative. A concept that equals that mean on
    every test row has no R² and is left out. Concepts are given as for `describe`.

    >>> codes = features[:, :2] ** 3
    >>> train, test = (features[:100], codes[:100]), (features[100:], codes[100:])
    >>> bool(0.4 < tcr.transfer.recoverability(*train, *test) < 0.9)
    True
    """
    check_aligned(train_features=train_features, concepts=train_concepts, weights=train_weights)
    check_aligned(test_features=test_features, concepts=test_concepts, weights=test_weights)
    train_features, encoding = from_frame(train_features)
    test_features = from_frame(test_features, encoding)[0]
    train_features, origin = centred(train_features, "train_features")
    if origin is not None and np.shape(test_features)[-1:] == origin.shape:
        test_features = less(as_features(test_features, "test_features", keep_wide=True), origin)
    train = as_sample(train_features, train_concepts, train_weights, "train_concepts", batch=True)
    test = as_sample(test_features, test_concepts, test_weights, "test_concepts", train.layout)
    if train.features.shape[1] != test.features.shape[1] or train.layout != test.layout:
        raise ValueError(
            f"The train rows have {train.features.shape[1]} features and the concepts "
            f"{list(train.layout.names)}, but the test rows have {test.features.shape[1]} and "
            f"{list(test.layout.names)}. Give both the same columns, of the same type."
        )
    if train.concepts.known is not None or test.concepts.known is not None:
        raise ValueError("`recoverability` takes no ignored labels. Give those rows a weight of 0.")
    return _recoverability(*resolved_alike([train, test]))


@closed_form
def _recoverability(train: Sample, test: Sample) -> Float[Array, ""]:
    train, test = train.clean(), test.clean()
    features = test.features - centre(train.features, train.weights)[1][None]
    wanted = test.concepts.columns - centre(train.concepts.columns, train.weights)[1][None]
    missed = wanted - features @ least_squares(*train.gram_pair())
    residual, total = (train.layout.total(test.weights @ part**2) for part in (missed, wanted))
    return safe_divide(total - residual, total).sum() / (total != 0).sum().astype(total.dtype)
