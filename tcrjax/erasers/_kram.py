"""KRaM: kernelised rate-distortion maximisation (Basu Roy Chowdhury et al., 2023)."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    Sample,
    as_sample,
    as_setting,
    cast_like,
    check_count,
    padded,
    promptly_compiled,
    require_key,
)
from tcrjax.editing import MLP, Scale, input_scale, mlp
from tcrjax.evaluation import largest_leakage
from tcrjax.numerics import (
    batch_drawer,
    check_normalisable,
    coding_rate,
    descend,
    kernel_rate,
    layer_norm,
)

from ._catalogue import Options, catalogued, table
from ._eraser import Eraser, make_eraser
from ._rows import each_concept, nan_unless_finite, validation_sample

DISTORTION = 0.5  # ε²
SEARCHED = "version", "rate_weight", "batch_size"
ENOUGH = {"anneal": 1.0, "leakage_limit": 0.095}
# A shallow network on small inputs, which evens the class means before it spends the task.
GENTLE = {"version": "authors", "layers": 2, "batch_size": 256, "steps": 3000} | ENOUGH
# Large batches, which even the means of the fitting rows closely.
THOROUGH = {"version": "published", "batch_size": 1024, "learning_rate": 3e-3} | ENOUGH
DEFAULTS: dict[str, dict[str, Any]] = {
    "authors": {"rate_weight": 1.0, "steps": 500, "batch_size": 200, "layers": 3},
    "published": {"rate_weight": 0.7, "steps": 500, "batch_size": 512, "layers": 4},
}


@catalogued(
    "kram",
    needs_key=True,
    stronger="lower its rate_weight",
    grid=lambda width, rank: [
        *table(SEARCHED, ("authors", 1.0, 200), ("published", 0.7, 256)),
        GENTLE | {"spread": 0.004, "learning_rate": 2.5e-3, "rate_weight": 1.2},
        GENTLE | {"spread": 0.007, "learning_rate": 1.4e-3},
        GENTLE | {"spread": 0.004, "learning_rate": 1.4e-3, "batch_size": 512},
        GENTLE | {"spread": 0.007, "learning_rate": 1.4e-3, "weight_decay": 1e-2},
        GENTLE | {"spread": 0.1, "learning_rate": 5e-3, "rate_weight": 0.3},
    ],
    fallback=[
        THOROUGH | {"steps": 1200},
        *table([*SEARCHED, "steps"], ("published", 0.3, 256, 2000)),
    ],
    recorded=lambda settings: {"version": "published" if settings["published"] else "authors"},
)
def kram(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    version: Literal["authors", "published"] = "authors",
    rate_weight: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    layers: int | None = None,
    learning_rate: Any = 1e-3,
    weight_decay: Any = 5e-4,
    bandwidth: Any = 0.25,
    spread: Any = 1.0,
    anneal: Any = 0.0,
    leakage_limit: Any = None,
) -> Eraser:
    """Train a network to spread out rows of similar concept, at the input's overall coding rate.

    It minimises `-R(Z|K) + λ |R(Z) - R(X)|`, where K is the similarity of the labels. The output
    has the input's width, in new coordinates. There is no guarantee, even for linear probes.

    Args:
        features, weights: as for `leace`. There must be at least three columns.
        concept: classes, values or vectors. Several concepts share the first term equally.
        task: not used.
        validation: `(features, concept)`, for `leakage_limit`.
        key: the source of randomness. Required.
        version: "authors" follows their code, with SGD. "published" follows the paper's formula,
            with Adam. The two weigh the terms differently, and are not equivalent.
        rate_weight: λ; 1 for "authors" and 0.7 for "published".
        steps: the number of updates; 500 by default.
        batch_size: the rows in each update; 200 for "authors" and 512 for "published".
        layers: the number of affine layers; 3 for "authors" and 4 for "published".
        learning_rate, weight_decay: of the optimiser.
        bandwidth: for a continuous concept, the distance over which the similarity of labels
            falls by a factor e, as a share of their mean distance.
        spread: the scale to which the inputs are brought. The authors' R(X) depends on it: a small
            one holds the output near a constant, where the objective first evens the class means.
            That leaves more of the task, and more of the concept to nonlinear probes.
        anneal: the share of the learning rate that a cosine takes away by the last step.
        leakage_limit: stop once the linear leakage of `evaluate`, measured every 50 steps, is
            within this on the fitting rows and on any `validation`. Further steps cost the task.

    >>> eraser = tcr.erasers.kram(features, concept, key=jax.random.key(0), steps=20)
    >>> eraser.method, eraser(features).shape
    ('kram', (200, 4))
    """
    if version not in DEFAULTS:
        raise ValueError(f"`version` must be 'authors' or 'published', but is {version!r}.")
    sample = as_sample(features, concept, weights, "concept")
    check_normalisable(sample.features.shape[1], "kram")

    def chosen(value: Any, name: str) -> Any:
        return DEFAULTS[version][name] if value is None else value

    sizes = {
        "published": version == "published",
        "steps": check_count(chosen(steps, "steps"), "steps"),
        "batch_size": check_count(chosen(batch_size, "batch_size"), "batch_size", 2),
        "layers": check_count(chosen(layers, "layers"), "layers"),
    }
    settings = {
        "rate_weight": as_setting(chosen(rate_weight, "rate_weight"), "rate_weight"),
        "learning_rate": as_setting(learning_rate, "learning_rate"),
        "weight_decay": as_setting(weight_decay, "weight_decay"),
        "bandwidth": as_setting(bandwidth, "bandwidth", strict=True),
        "spread": as_setting(spread, "spread", strict=True),
        "anneal": as_setting(anneal, "anneal", 0, 1),
    }
    held_out = None
    if leakage_limit is not None:
        settings["leakage_limit"] = as_setting(leakage_limit, "leakage_limit", 0, 1)
        held_out = None if validation is None else validation_sample(validation, sample)
    sample = padded(sample, batch_size=sizes["batch_size"])
    held_out = held_out and padded(held_out)
    return _fit(sample, held_out, sizes, settings, require_key(key, "kram"))


@promptly_compiled
def _fit(
    sample: Sample, held_out: Sample | None, sizes: Options, settings: Options, key: PRNGKeyArray
) -> Eraser:
    sample = sample.clean()
    settings = cast_like(settings, sample.features)
    start_key, steps_key = jax.random.split(key)
    scale = input_scale(sample)
    scale = Scale(scale.origin, scale.factor * settings["spread"])
    inputs = Sample(scale.apply(sample.features), sample.concepts, sample.pooled().weights)
    draw = batch_drawer(inputs, sizes["batch_size"])

    def loss(network: MLP, key: PRNGKeyArray) -> Float[Array, ""]:
        batch = draw(key)
        return _objective(network.apply(batch.features), batch, sizes["published"], settings)

    def leaks_little(network: MLP) -> Array:
        train, val = (
            part.with_features(network.apply(scale.apply(part.features.astype(scale.origin.dtype))))
            for part in (sample, sample if held_out is None else held_out.clean())
        )
        return largest_leakage(train, val) <= settings["leakage_limit"]

    rate = optax.cosine_decay_schedule(
        settings["learning_rate"], sizes["steps"], 1 - settings["anneal"]
    )
    optimizer = optax.chain(
        optax.add_decayed_weights(settings["weight_decay"]),
        optax.adam(rate) if sizes["published"] else optax.sgd(rate, momentum=0.9),
    )
    (width,) = scale.widths
    start = mlp(width, hidden=[width] * (sizes["layers"] - 1), key=start_key)
    done = leaks_little if "leakage_limit" in settings else None
    network, history = descend(
        loss, cast_like(start, sample.features), optimizer, sizes["steps"], steps_key, done
    )
    checked = Scale(nan_unless_finite(scale.origin, sample), scale.factor)
    return make_eraser("kram", [checked, network], history, **sizes, **settings)


def _objective(
    outputs: Float[Array, "m d"], batch: Sample, published: bool, settings: dict[str, Array]
) -> Float[Array, ""]:
    count, width = outputs.shape
    outputs, inputs = layer_norm(outputs), batch.features
    if published:  # rows of unit length on both sides, and bits
        inputs, unit = layer_norm(inputs), math.log(2)
        gain = kernel_gain = 1 / (count * DISTORTION)
    else:
        gain, kernel_gain, unit = width / (count * DISTORTION), count / (width * DISTORTION), 1
    spreads = [
        kernel_rate(outputs, one.concepts, one.weights, kernel_gain, settings["bandwidth"])
        for one in each_concept(batch)
    ]
    drift = jnp.abs(coding_rate(outputs, gain) - coding_rate(inputs, gain))
    return (settings["rate_weight"] * drift - jnp.stack(spreads).mean()) / unit
