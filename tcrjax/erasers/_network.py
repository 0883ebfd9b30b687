"""What TCR-DIS and TCR-ERA share: `edit` on one network, and the eraser that follows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tcrjax.concepts import check_method, check_score, padded_for
from tcrjax.core import (
    Concepts,
    Sample,
    Status,
    as_features,
    cast_like,
    centre,
    check_count,
    compiled,
    fits_host,
    is_traced,
)
from tcrjax.editing import Rowwise, check_optimizer, edit, input_scale, mlp

from ._catalogue import Options
from ._eraser import Eraser, make_eraser

EraserFunction = Callable[..., Eraser]

MOST_AT_ONCE, USUAL_BATCH = 16_384, 4096


def rows_per_step(sample: Sample, batch_size: int | None) -> int | None:
    """The size of a batch, or `None` for all rows."""
    count = len(sample.weights)
    if batch_size is None:
        return None if count <= MOST_AT_ONCE else USUAL_BATCH
    return batch_size if check_count(batch_size, "batch_size", 2) < count else None


class Training(NamedTuple):
    method: str
    options: Options  # for `edit`
    hidden: int
    settings: Options  # also for `edit`, and recorded in the eraser
    recorded: Options  # only recorded
    own_score: bool


def positions(sample: Sample, tasks: Concepts) -> tuple[range, range]:
    count = len(sample.layout)
    return range(count), range(count, count + len(tasks.layout))


def all_classes(sample: Sample, tasks: Concepts) -> bool:
    return all(concept.classes is not None for concept in sample.layout + tasks.layout)


def fit_network(
    sample: Sample,
    tasks: Concepts,
    training: Training,
    key: PRNGKeyArray,
    then: EraserFunction | None,
    features: Any,
    **passed: Any,
) -> Eraser:
    """`passed` is the caller's own `concept`, `task`, `weights` and `validation`, for `then`."""
    score, batch_size = training.options["score"], training.options["batch_size"]
    check_method(score, training.options["interaction"])
    check_optimizer(training.options["optimizer"])
    if score.given is not None:
        raise ValueError("`score` has a `given`, which this method cannot use. See `tcr_guard`.")
    if then is not None and not callable(then):
        raise ValueError(f"`then` must be a function such as `tcr.erasers.leace`, not {then!r}.")
    check_score(sample.with_concepts(sample.concepts, tasks), score, batch_size)
    if is_traced(sample, tasks, training, key) and passed["validation"] is None:
        # Under `vmap` this makes the whole method one program. Eagerly, `then` may be host code.
        passed |= {"concept": sample.concepts, "task": tasks, "weights": sample.weights}
        fit, rows = compiled(_train_and_follow), sample.weights.shape
    else:
        fit, rows = _train_and_follow, as_features(features).shape[:-1]
    return fit(sample, tasks, training, key, then, rows, **passed)


def _train_and_follow(
    sample: Sample,
    tasks: Concepts,
    training: Training,
    key: PRNGKeyArray,
    then: EraserFunction | None,
    rows: tuple[int, ...],
    concept: Any,
    validation: Any,
    **passed: Any,
) -> Eraser:
    both = padded_for(training.options["score"], sample.with_concepts(sample.concepts, tasks))
    network, outputs, key = _train(both, training, key)
    if then is None:
        return network
    if not is_traced(network) and network.status == Status.NON_FINITE:
        raise ValueError("Training diverged to NaN. Lower `learning_rate`.")
    validation = validation and (network(validation[0]), *validation[1:])
    edited: Any = np.asarray(outputs) if fits_host(outputs) else outputs  # so as not to compile
    edited = jax.device_put(edited[: len(sample.weights)].reshape(*rows, -1))
    following = then(edited, concept, key=key, validation=validation, **passed)
    if not isinstance(following, Eraser):
        following = make_eraser("custom", [Rowwise(following, edited.shape[-1])])
    return network.followed_by(following)


@compiled
def _train(
    sample: Sample, training: Training, key: PRNGKeyArray
) -> tuple[Eraser, Array, PRNGKeyArray]:
    """The network, its output on the fitting rows, and a key left over."""
    sample = sample.clean()
    start_key, edit_key, spare_key = jax.random.split(key, 3)
    scale = input_scale(sample)
    inputs = scale.apply(sample.features)
    network = cast_like(mlp(inputs.shape[1], hidden=training.hidden, key=start_key), inputs)
    options = training.options | training.settings
    fit = edit(
        inputs, sample.concepts, key=edit_key, transform=network, weights=sample.weights, **options
    )
    settings = training.settings | training.recorded
    settings |= {"steps": options["steps"], "hidden": training.hidden}
    own_optimizer = hasattr(options["optimizer"], "init")
    if options["optimizer"] == "sgd":
        settings["sgd"] = True
    if training.own_score or own_optimizer:
        settings["customised"] = True
    if options["batch_size"]:
        settings["batch_size"] = options["batch_size"]
    if own_optimizer:
        del settings["learning_rate"]
    # Scores ignore the output's mean, so Adam moves it by rounding error alone. It is set to 0.
    outputs = fit.transform.apply(inputs)
    _, mean = centre(outputs, sample.weights)
    trained = eqx.tree_at(lambda n: n.layers[-1].bias, fit.transform, replace_fn=lambda b: b - mean)
    eraser = make_eraser(training.method, [scale, trained], fit.history, **settings)
    return eraser, outputs - mean[None], spare_key
