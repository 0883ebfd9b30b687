"""Train students, score them, and choose their β on validation rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcrjax import transfer
from tcrjax.evaluation import draw_split
from tcrjax.transfer import Network

from ._distill_teacher import SEED, ConceptSet, Teacher, load_network
from ._distill_train import SHARED_SETTINGS, Course, Pupil, diverged, kept_at, train

VALIDATION_SHARES = 0.9, 0.1
TOP1_SLACK = 0.01
LARGEST_FEATURE = 1e15

Score = dict[str, Any]


class Variant(NamedTuple):
    """A method with its weight, and for TCR the number of concepts that it is trained on."""

    method: str
    beta: float = 0.0
    concepts: int | None = None


class Students:
    def __init__(self, teacher: Teacher, concept_sets: Mapping[int, ConceptSet]) -> None:
        self.teacher, self.concept_sets = teacher, concept_sets
        self.data, self.protocol = teacher.data, teacher.protocol
        self.reused = 0

    def run(self, variants: Sequence[Variant], seed: int, validating: bool = False) -> list[Score]:
        """Scores on the test rows; if `validating`, on a tenth of the train rows, held out."""
        data, protocol = self.data, self.protocol
        rows, held_out = np.arange(len(data.train_labels)), None
        if validating:
            split = draw_split([data.train_labels], len(rows), SEED, shares=VALIDATION_SHARES)
            rows, held_out = rows[split == 0], rows[split == 1]
            if not len(held_out) or len(rows) < protocol.batch:
                raise ValueError(f"{data.origin} has too few images to choose β on. Give one β.")
        stage = f"{'validation-' * validating}seed{seed}"
        paths = [self._path(variant, stage) for variant in variants]
        pupils = [self._pupil(v, p) for v, p in zip(variants, paths, strict=True) if not p.exists()]
        self.reused += len(paths) - len(pupils)
        title = "choosing β" if validating else f"students of seed {seed}"
        course = Course(
            title, protocol.student, protocol.epochs, protocol.learning_rate, seed, rows
        )
        train(pupils, course, self.teacher.network, data, protocol, self.teacher.progress)

        scores: list[Score] = []
        for variant, path in zip(variants, paths, strict=True):
            self.teacher.progress(f"{title}: scoring", len(scores), len(paths))
            figures = self.score(load_network(path, protocol.student, data), held_out)
            scores.append(variant._asdict() | {"seed": seed, "file": f"runs/{path.name}"} | figures)
        return scores

    def _path(self, variant: Variant, stage: str) -> Path:
        settings = self.protocol.picked("student", "epochs", "learning_rate", *SHARED_SETTINGS)
        causes = [self.teacher.data_tag if variant.method == "student" else self.teacher.tag]
        if variant.concepts is not None:
            causes.append(self.concept_sets[variant.concepts].path.name)
            settings |= self.protocol.picked("bank", "adjusted")
        if variant.method == "topkd":
            causes.append(self.teacher.rips_path.name)
        return kept_at(self.teacher.folder, f"{variant.method}-{stage}", variant, settings, causes)

    def _pupil(self, variant: Variant, path: Path) -> Pupil:
        pupil = Pupil(path, variant.method, variant.beta)
        if variant.concepts is not None:
            concepts = self.concept_sets[variant.concepts]
            return pupil._replace(codes=concepts.train_codes, reference=concepts.described)
        if variant.method == "topkd":
            return pupil._replace(reference=self.teacher.rips_net)
        return pupil

    def score(self, network: Network, held_out: np.ndarray | None = None) -> Score:
        """Top-1, and the recoverability of each concept set. Both are `None` after divergence."""
        data = self.data
        images, labels = data.test_images, data.test_labels
        fitted = np.arange(len(data.train_labels))
        if held_out is not None:
            images, labels = data.train_images[held_out], data.train_labels[held_out]
            fitted = np.setdiff1d(fitted, held_out)
        train_features = transfer.predict(network, data.train_images[fitted])[1]
        logits, features = transfer.predict(network, images)
        bounded = all(np.abs(part).max() < LARGEST_FEATURE for part in (train_features, features))
        if diverged(network) or not bounded:
            return {"top1": None, "recoverability": dict.fromkeys(map(str, self.concept_sets))}

        def recovered(concepts: ConceptSet) -> float:
            wanted = concepts.test_codes if held_out is None else concepts.train_codes[held_out]
            known = concepts.train_codes[fitted]
            return float(transfer.recoverability(train_features, known, features, wanted))

        return {
            "top1": float((logits.argmax(axis=1) == labels).mean()),
            "recoverability": {str(k): recovered(one) for k, one in self.concept_sets.items()},
        }

    def choose(
        self, groups: Sequence[list[Variant]], seed: int
    ) -> tuple[list[Variant], list[Score]]:
        """One variant from each group, and the validation scores of those that had a rival."""
        contested = [variant for group in groups if len(group) > 1 for variant in group]
        if not contested:
            return [group[0] for group in groups], []
        tried = [Variant("kd"), *contested]
        scores = dict(zip(tried, self.run(tried, seed, validating=True), strict=True))
        chosen = []
        for group in groups:
            concepts = group[0].concepts or self.protocol.concepts[0]
            rivals = [scores[variant] for variant in group if variant in contested]
            chosen.append(group[best_of(rivals, scores[tried[0]], concepts) if rivals else 0])
        return chosen, [s | {"chosen": v in chosen and v in contested} for v, s in scores.items()]


def best_of(scores: Sequence[Score], kd: Score, concepts: int) -> int:
    """The most recoverable whose top-1 is within a point of KD's, or else the most accurate."""

    def merit(index: int) -> tuple[int, float]:
        top1 = scores[index]["top1"]
        if top1 is None:
            return 0, 0.0
        if round(top1 - (kd["top1"] or 0) + TOP1_SLACK, 9) < 0:
            return 1, top1
        return 2, scores[index]["recoverability"][str(concepts)]

    return max(range(len(scores)), key=merit)
