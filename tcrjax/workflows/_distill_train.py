"""Train networks side by side on the same batches, so that one teacher pass serves them all."""

import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tcrjax import transfer
from tcrjax.data import Images, save
from tcrjax.transfer import Learner, Network

from ._dataset import digest
from ._distill_checkpoints import restore_checkpoint, save_checkpoint
from ._distill_protocol import Protocol, rate_factor
from ._output import Progress

FORMAT = 1
SHARED_SETTINGS = "schedule", "batch", "weight_decay", "shift"


def kept_at(folder: Path, name: str, *causes: Any) -> Path:
    """The file for a result. Its name digests all that determines it, so runs never mix."""
    tag = digest(np.array(json.dumps([FORMAT, *causes], sort_keys=True)))[:12]
    return folder / f"{name}-{tag}.safetensors"


def diverged(network: Network) -> bool:
    """Every array counts: a running variance that has overflowed still gives finite outputs."""
    return not all(np.isfinite(leaf).all() for leaf in jax.device_get(jax.tree.leaves(network)))


class Course(NamedTuple):
    """What networks that train together share. `rows` are the train images that they see."""

    title: str
    architecture: str
    epochs: int
    learning_rate: float
    seed: int
    rows: np.ndarray


class Pupil(NamedTuple):
    """One network to train and save at `path`. `codes` are the concepts of every train image."""

    path: Path
    method: str
    beta: float = 0.0
    codes: np.ndarray | None = None
    reference: Any = None

    @property
    def checkpoints(self) -> Path:
        return self.path.with_suffix(".checkpoints")


def train(
    pupils: Sequence[Pupil],
    course: Course,
    teacher: Network | None,
    data: Images,
    protocol: Protocol,
    progress: Progress,
) -> None:
    """Train each pupil from its checkpoint, if any, and save it.

    Batches depend only on the seed and the epoch, so neither a restart nor the company that a
    pupil trains in changes its result.
    """
    states = {p.path: _resume(p, course, teacher, data, protocol) for p in pupils}
    saved_at = time.monotonic()
    while states:
        epoch = min(done for done, _ in states.values())
        due = [pupil for pupil in pupils if pupil.path in states and states[pupil.path][0] == epoch]
        learners = [states.pop(pupil.path)[1] for pupil in due]
        learners = _epoch(due, learners, epoch, course, teacher, data, protocol, progress)
        overdue = time.monotonic() - saved_at >= protocol.checkpoint_seconds
        for pupil, learner in zip(due, learners, strict=True):
            if diverged(learner.network) or epoch + 1 == course.epochs:
                notes = {"network": course.architecture, "num_classes": data.num_classes}
                save(pupil.path, learner.network, notes=notes)
                shutil.rmtree(pupil.checkpoints, ignore_errors=True)
                continue
            states[pupil.path] = epoch + 1, learner
            if overdue:
                save_checkpoint(pupil.checkpoints, epoch + 1, learner)
        saved_at = time.monotonic() if overdue else saved_at


def _resume(
    pupil: Pupil, course: Course, teacher: Network | None, data: Images, protocol: Protocol
) -> tuple[int, Learner]:
    network_key, adapter_key = jax.random.split(jax.random.key(course.seed))
    network = transfer.network(course.architecture, data.num_classes, key=network_key)
    bank = None if pupil.codes is None else (protocol.bank, pupil.codes.shape[1])
    images = data.train_images[:1]
    fresh = transfer.start_learner(pupil.method, network, teacher, images, bank, adapter_key)
    return restore_checkpoint(pupil.checkpoints, fresh)


def _epoch(
    pupils: Sequence[Pupil],
    learners: list[Learner],
    epoch: int,
    course: Course,
    teacher: Network | None,
    data: Images,
    protocol: Protocol,
    progress: Progress,
) -> list[Learner]:
    random = np.random.default_rng([course.seed, epoch])
    steps = len(course.rows) // protocol.batch
    batches = transfer.augmented_batches(
        data.train_images, course.rows, protocol.batch, protocol.shift, random
    )
    untaught = all(pupil.method == "student" for pupil in pupils)
    for step, (rows, images) in enumerate(batches):
        doing = f"{course.title}: epoch {epoch + 1} of {course.epochs}"
        progress(doing, epoch * steps + step, course.epochs * steps)
        rate = course.learning_rate * rate_factor(
            protocol.schedule, epoch, step / steps, course.epochs
        )
        images, labels = jax.device_put((images, data.train_labels[rows]))
        taught = None if untaught else transfer.teach(teacher, images)
        for index, (_, method, beta, codes, reference) in enumerate(pupils):
            lesson = None
            if taught is not None and method != "student":
                lesson = transfer.Lesson(taught, None if codes is None else codes[rows], reference)
            filling = method == "tcr" and epoch == 0
            rates = transfer.Rates(rate, protocol.weight_decay, 0.0 if filling else beta)
            learners[index], _ = transfer.train_step(
                method, learners[index], images, labels, lesson, rates
            )
    return learners
