"""Train networks side by side on the same batches, so that one teacher pass serves them all."""

import dataclasses
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int, UInt8

from tcrjax.core import Progress
from tcrjax.transfer import init_bank

from ._images import Images, augmented_batches
from ._layers import split_trained
from ._methods import METHODS, Extras, Objective, kd_loss
from ._networks import Activations, Network, forward, network
from ._settings import Settings

MOMENTUM = optax.trace(0.9)


class TrainingState(NamedTuple):
    """Everything that a training step changes. The field names are the checkpoints' keys."""

    network: Network
    extras: Extras
    momentum: optax.OptState


def initial_state(network: Network, extras: Extras = Extras()) -> TrainingState:
    parameters, _ = split_trained((network, extras.adapter))
    return TrainingState(network, extras, MOMENTUM.init(parameters))


@jax.jit
def train_step(
    state: TrainingState,
    objective: Objective,
    images: UInt8[Array, "n h w 3"],
    labels: Int[Array, "n"],
    teacher: Activations | None,
    learning_rate: float,
    weight_decay: float,
) -> tuple[TrainingState, Float[Array, ""]]:
    """SGD with momentum and weight decay on one batch. Returns the next state and its loss.

    Loop over it in Python: on a CPU, `scan` makes it 100 times slower.
    """
    gamma, alpha, term, _ = METHODS[objective.method]
    parameters, running = split_trained((state.network, state.extras.adapter))

    def total(parameters: Any) -> tuple[Array, tuple[Network, Extras]]:
        network, adapter = eqx.combine(parameters, running)
        student, network = network.train_pass(images)
        extras = state.extras._replace(adapter=adapter)
        errors = optax.softmax_cross_entropy_with_integer_labels(student.logits, labels)
        value = gamma * errors.mean()
        if teacher is not None and alpha:
            value += alpha * kd_loss(student.logits, teacher.logits)
        if teacher is not None and term is not None:
            own, extras = term(student, teacher, objective, extras)
            value += objective.beta * own
        return value, (network, extras)

    (value, (network, extras)), slopes = jax.value_and_grad(total, has_aux=True)(parameters)
    slopes = optax.tree.add_scale(slopes, weight_decay, parameters)
    direction, momentum = MOMENTUM.update(slopes, state.momentum)
    parameters = optax.tree.add_scale(parameters, -learning_rate, direction)
    network, adapter = eqx.combine(parameters, split_trained((network, extras.adapter))[1])
    return TrainingState(network, extras._replace(adapter=adapter), momentum), value


class Store:
    """Keeps what one experiment finishes, in memory. A subclass that writes files can resume."""

    origin = "The data"  # what messages call the images

    def open(self) -> None:
        """Called once the experiment has been checked, and before any work."""
        self._kept: dict[Path, Any] = {}

    def digest(self, *arrays: np.ndarray) -> str:
        """What tells one experiment's images or teacher from another's."""
        return ""

    def path(self, name: str, *causes: Any) -> Path:
        """Where a result is kept. It digests all that determines the result, so runs never mix."""
        return Path(f"{name}-{zlib.crc32(repr(causes).encode()):08x}")

    def __contains__(self, path: Path) -> bool:
        return path in self._kept

    def save(self, path: Path, value: Any, **notes: Any) -> None:
        self._kept[path] = value

    def load(self, path: Path, like: Any = None) -> Any:
        return self._kept[path]

    def load_network(self, path: Path, architecture: str, num_classes: int) -> Network:
        return self.load(path)

    def save_checkpoint(self, path: Path, epochs_done: int, state: Any) -> None:
        """Keep the training state of the unfinished network for `path`."""

    def restore_checkpoint(self, path: Path, fresh: Any) -> tuple[int, Any]:
        """The epochs done and the training state after them; 0 and `fresh` if none was kept."""
        return 0, fresh


def diverged(network: Network) -> bool:
    """Every array counts: a running variance that has overflowed still gives finite outputs."""
    return not all(np.isfinite(leaf).all() for leaf in jax.device_get(jax.tree.leaves(network)))


class Trainer(NamedTuple):
    """Trains students as `settings` describes them, or with no teacher, a network alone."""

    data: Images
    settings: Settings
    store: Store
    progress: Progress
    teacher: Network | None = None

    def train(self, title: str, objectives: Mapping[Path, Objective], rows: Any, seed: int) -> None:
        """Train a network for each path on these train rows, from any checkpoint, and save it.

        Batches depend only on the seed and the epoch, so neither a restart nor the other networks
        change its result.
        """
        data, settings, store, progress, teacher = self
        done, states = {}, {}
        for path, objective in objectives.items():
            done[path], states[path] = store.restore_checkpoint(path, self._start(objective, seed))
        steps, saved_at = len(rows) // settings.batch, time.monotonic()
        while states:
            epoch = min(done[path] for path in states)
            due = {path: objectives[path] for path in states if done[path] == epoch}
            alone = all(objective.method == "student" for objective in due.values())
            random = np.random.default_rng([seed, epoch])
            batches = augmented_batches(data.train_images, rows, settings, random)
            for step, (chosen, images) in enumerate(batches):
                doing = f"{title}: epoch {epoch + 1} of {settings.epochs}"
                progress(doing, epoch * steps + step, settings.epochs * steps)
                batch = jax.device_put((images, data.train_labels[chosen]))
                outputs = None if alone else forward(teacher, batch[0])
                rates = settings.rate_at(epoch, step / steps), settings.weight_decay
                for path, objective in due.items():
                    if objective.concepts is not None:  # the first epoch only fills the bank
                        beta, codes = objective.beta if epoch else 0.0, objective.concepts[chosen]
                        objective = dataclasses.replace(objective, beta=beta, concepts=codes)
                    given = None if objective.method == "student" else outputs
                    states[path], _ = train_step(states[path], objective, *batch, given, *rates)

            overdue = time.monotonic() - saved_at >= settings.checkpoint_seconds
            for path in due:
                done[path] += 1
                if diverged(states[path].network) or done[path] == settings.epochs:
                    notes = {"network": settings.student, "num_classes": data.num_classes}
                    store.save(path, states.pop(path).network, **notes)
                elif overdue:
                    store.save_checkpoint(path, done[path], states[path])
            saved_at = time.monotonic() if overdue else saved_at

    def _start(self, objective: Objective, seed: int) -> TrainingState:
        network_key, adapter_key = jax.random.split(jax.random.key(seed))
        student = network(self.settings.student, self.data.num_classes, key=network_key)
        if objective.concepts is not None:
            shape = self.settings.bank, len(student.classifier.matrix), objective.concepts.shape[1]
            return initial_state(student, Extras(bank=init_bank(*shape)))
        if (build := METHODS[objective.method].adapter) is None:
            return initial_state(student)
        image = self.data.train_images[:1]
        own, wanted = (jax.eval_shape(forward, one, image) for one in (student, self.teacher))
        return initial_state(student, Extras(build(own, wanted, adapter_key)))
