"""One step of distillation. Loop over it in Python: on a CPU, `scan` makes it 100 times slower."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8
from numpy.lib.stride_tricks import sliding_window_view

from ._bank import init_bank
from ._layers import split_trained
from ._methods import METHODS, Extras, Lesson, kd_loss
from ._networks import Activations, Network

MOMENTUM = optax.trace(0.9)


class Learner(NamedTuple):
    """Everything that a training step changes."""

    network: Network
    extras: Extras
    momentum: optax.OptState


class Rates(NamedTuple):
    """A step's numeric settings, which are traced."""

    learning_rate: Any
    weight_decay: Any
    beta: Any


def start_learner(
    method: str,
    network: Network,
    teacher: Network | None,
    images: UInt8[Array | np.ndarray, "n h w 3"],
    bank_shape: tuple[int, int] | None,
    key: PRNGKeyArray,
) -> Learner:
    """`images` only gives shapes. `bank_shape` is the rows and concepts of TCR's bank."""
    extras, build = Extras(), METHODS[method].adapter
    if build is not None and teacher is not None:
        own, taught = (jax.eval_shape(teach, one, images) for one in (network, teacher))
        extras = Extras(adapter=build(own, taught, key))
    if bank_shape is not None:
        width = len(network.classifier.matrix)
        extras = Extras(bank=init_bank(bank_shape[0], width, bank_shape[1]))
    return Learner(network, extras, MOMENTUM.init(split_trained((network, extras.adapter))[0]))


@jax.jit
def teach(teacher: Network, images: UInt8[Array, "n h w 3"]) -> Activations:
    return teacher(images)


@jax.jit(static_argnames="method")
def train_step(
    method: str,
    learner: Learner,
    images: UInt8[Array, "n h w 3"],
    labels: Int[Array, "n"],
    lesson: Lesson | None,
    rates: Rates,
) -> tuple[Learner, Float[Array, ""]]:
    """SGD with momentum and weight decay on one batch. Returns the learner and its loss."""
    gamma, alpha, term, _ = METHODS[method]
    parameters, running = split_trained((learner.network, learner.extras.adapter))

    def objective(parameters: Any) -> tuple[Array, tuple[Network, Extras]]:
        network, adapter = eqx.combine(parameters, running)
        student, network = network.train_pass(images)
        extras = learner.extras._replace(adapter=adapter)
        value = (
            gamma * optax.softmax_cross_entropy_with_integer_labels(student.logits, labels).mean()
        )
        if lesson is not None and alpha:
            value += alpha * kd_loss(student.logits, lesson.teacher.logits)
        if lesson is not None and term is not None:
            own, extras = term(student, lesson, extras)
            value += rates.beta * own
        return value, (network, extras)

    (value, (network, extras)), slopes = jax.value_and_grad(objective, has_aux=True)(parameters)
    slopes = optax.tree.add_scale(slopes, rates.weight_decay, parameters)
    direction, momentum = MOMENTUM.update(slopes, learner.momentum)
    parameters = optax.tree.add_scale(parameters, -rates.learning_rate, direction)
    network, adapter = eqx.combine(parameters, split_trained((network, extras.adapter))[1])
    return Learner(network, extras._replace(adapter=adapter), momentum), value


def augmented_batches(
    images: UInt8[np.ndarray, "n h w 3"],
    rows: Int[np.ndarray, "m"],
    batch: int,
    shift: int,
    random: np.random.Generator,
) -> Iterator[tuple[Int[np.ndarray, "batch"], UInt8[np.ndarray, "batch h w 3"]]]:
    """An epoch of whole batches of `rows`, each image shifted on black and perhaps mirrored."""
    order = random.permutation(rows)[: len(rows) // batch * batch]
    margin = (0, 0), (shift, shift), (shift, shift), (0, 0)
    for chosen in order.reshape(-1, batch):
        windows = sliding_window_view(np.pad(images[chosen], margin), images.shape[1:], (1, 2, 3))
        down, across = random.integers(2 * shift + 1, size=(2, batch))
        moved, mirrored = windows[np.arange(batch), down, across, 0], random.random(batch) < 0.5
        moved[mirrored] = moved[mirrored, :, ::-1]
        yield chosen, moved
