"""The teacher, and what is derived from it once: its concepts and TopKD's RipsNet."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from tcrjax import transfer
from tcrjax.concepts import MSE, TCR, describe
from tcrjax.data import Images, load, read_notes, save
from tcrjax.transfer import Dictionary, Network, RipsNet

from ._dataset import digest
from ._distill_protocol import Protocol
from ._distill_train import SHARED_SETTINGS, Course, Pupil, diverged, kept_at, train
from ._output import Progress

SEED = 0  # one teacher and one set of concepts serve all of the students' seeds
CROPPED_AT_ONCE = 250


class ConceptSet(NamedTuple):
    """A dictionary, the codes of the whole train and test images, and the teacher's TCR."""

    path: Path
    dictionary: Dictionary
    train_codes: np.ndarray
    test_codes: np.ndarray
    described: TCR


class Teacher:
    """Loads or trains the network. What follows from it is made when first asked for, and kept."""

    def __init__(
        self, file: Path | None, data: Images, protocol: Protocol, folder: Path, progress: Progress
    ) -> None:
        self.data, self.protocol, self.folder, self.progress = data, protocol, folder, progress
        self.data_tag = digest(data.train_images, data.train_labels, np.array(data.num_classes))
        self.path = file or self._train()
        self.network = load_network(self.path, protocol.teacher, data)
        self.tag = digest(*jax.device_get(jax.tree.leaves(self.network)), np.array(self.data_tag))
        progress("the teacher's features", 0, 1)
        self.train_features = transfer.predict(self.network, data.train_images)[1]
        self.test_features = transfer.predict(self.network, data.test_images)[1]
        if diverged(self.network) or not np.isfinite(self.train_features).all():
            raise ValueError(
                f"The teacher {self.path} is not finite. If it was trained here, lower "
                "teacher_learning_rate with --set."
            )
        count = len(data.train_images)
        self.cropped = np.random.default_rng(SEED).permutation(count)[: protocol.crop_images]

    def _train(self) -> Path:
        protocol = self.protocol
        names = "teacher", "teacher_epochs", "teacher_learning_rate"
        settings = protocol.picked(*names, *SHARED_SETTINGS)
        path = kept_at(self.folder, "teacher", self.data_tag, settings)
        if not path.exists():
            rows = np.arange(len(self.data.train_images))
            rate = protocol.teacher_learning_rate
            course = Course("teacher", protocol.teacher, protocol.teacher_epochs, rate, SEED, rows)
            train([Pupil(path, "student")], course, None, self.data, protocol, self.progress)
        return path

    @functools.cached_property
    def crop_features(self) -> np.ndarray:
        """Shape (images, grid², d), for the train images in `cropped`."""
        parts = []
        for start in range(0, len(self.cropped), CROPPED_AT_ONCE):
            self.progress("the teacher's features of crops", start, len(self.cropped))
            images = self.data.train_images[self.cropped[start : start + CROPPED_AT_ONCE]]
            crops = np.asarray(transfer.crops(images, self.protocol.grid))
            features = transfer.predict(self.network, crops.reshape(-1, *images.shape[1:]))[1]
            parts.append(features.reshape(*crops.shape[:2], -1))
        return np.concatenate(parts)

    def concept_set(self, count: int) -> ConceptSet:
        settings = self.protocol.picked("grid", "crop_images")
        path = kept_at(self.folder, f"concepts-k{count}", self.tag, settings)
        if not path.exists():
            save(path, transfer.discover(self.crop_features, count, key=jax.random.key(SEED)))
        dictionary = load(path)
        train, test = (
            np.asarray(dictionary.encode(rows))
            for rows in (self.train_features, self.test_features)
        )
        described = describe(self.train_features, train, MSE(adjusted=self.protocol.adjusted))
        return ConceptSet(path, dictionary, train, test, described)

    @property
    def rips_path(self) -> Path:
        names = "rips_passes", "rips_clouds", "rips_epochs", "batch", "shift"
        return kept_at(self.folder, "ripsnet", self.tag, self.protocol.picked(*names))

    @functools.cached_property
    def rips_net(self) -> RipsNet:
        protocol, images = self.protocol, self.data.train_images
        if not self.rips_path.exists():
            self.progress("TopKD's RipsNet", 0, 1)
            random, rows = np.random.default_rng(SEED), np.arange(len(images))
            passes = (
                transfer.augmented_batches(images, rows, protocol.batch, protocol.shift, random)
                for _ in range(protocol.rips_passes)
            )
            features = np.concatenate(
                [transfer.teach(self.network, batch).features for one in passes for _, batch in one]
            )
            sizes = protocol.batch, protocol.rips_clouds, protocol.rips_epochs
            save(self.rips_path, transfer.fit_rips_net(features, *sizes, SEED))
        like = transfer.rips_net(self.train_features.shape[1], jax.random.key(SEED))
        return load(self.rips_path, like=like)


def load_network(path: Path, architecture: str, data: Images) -> Network:
    like = transfer.network(architecture, data.num_classes, key=jax.random.key(SEED))
    if path.suffix != ".safetensors":
        try:
            return transfer.load_torch(path, like)
        except transfer.OtherNetworkError as error:
            raise ValueError(
                f"{error.args[0]} It is no {architecture} for {data.num_classes} classes: name its "
                "network with --set teacher=, or use --preset paper for a resnet32x4."
            ) from error
    notes = read_notes(path)
    saved = notes.get("network", architecture), notes.get("num_classes", data.num_classes)
    if saved != (architecture, data.num_classes):
        raise ValueError(
            f"{path} holds a {saved[0]} for {saved[1]} classes, but a {architecture} for "
            f"{data.num_classes} is needed. Name its network with --set teacher=, on its own data."
        )
    return load(path, like=like)
