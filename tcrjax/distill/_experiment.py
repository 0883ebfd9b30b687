"""Distil one teacher into students by several methods, and tabulate what each one recovers."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from tcrjax.concepts import MSE, TCR, describe
from tcrjax.core import Progress, check_count, quiet, warn
from tcrjax.datasets import draw_split
from tcrjax.transfer import Dictionary, discover, recoverability

from ._images import Images, augmented_batches, checked_images, crops, top_crops
from ._methods import METHODS, Objective, regressor
from ._networks import IMAGES_AT_ONCE, Network, forward, network, predict
from ._settings import SHARED, STUDENT, Settings, settings_of
from ._topkd import RipsNet, fit_rips_net, rips_net
from ._training import Store, Trainer, diverged

SEED = 0  # one teacher and one set of concepts serve all of the students' seeds
VALIDATION_SHARES = 0.9, 0.1
TOP1_SLACK = 0.01
LARGEST_FEATURE = 1e15
CPU_FLOPS = 1e11  # what convolutions reach on a few cores
LONG_HOURS = 3

Score = dict[str, Any]


class Variant(NamedTuple):
    """A method with its weight, and for TCR the number of concepts that it is trained on."""

    method: str
    beta: float = 0.0
    concepts: int | None = None


class ConceptSet(NamedTuple):
    """A dictionary, the codes of the whole train and test images, and the teacher's TCR."""

    path: Path
    dictionary: Dictionary
    train_codes: np.ndarray
    test_codes: np.ndarray
    described: TCR


def run(
    train_images: Any,
    train_labels: Any,
    test_images: Any,
    test_labels: Any,
    *,
    preset: str = "small",
    settings: Mapping[str, Any] | None = None,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (0,),
    teacher: Network | Path | None = None,
    store: Store | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Train a teacher, discover its concepts, and train and score a student by each method.

    Images are uint8 of shape (n, height, width, 3), and labels are integers from 0. The result is
    the command's `results.json`, whose "table" has each method's means and deviations over its
    "runs". It also has the "networks" by each run's "file", and for the first set of concepts their
    "top_crops" and the "teacher_tcr".

    Args:
        preset: small, for a CPU; paper or paper-shufflenet, for an accelerator.
        settings: changes to the preset, as the command's `--set` makes them.
        methods: any of student, kd, fitnet, spkd, topkd and tcr. By default all.
        seeds: one student of each method is trained for each.
        teacher: a trained network of the setting "teacher", or its path in `store`.
        store: what keeps networks and checkpoints. The command's is a folder; by default, memory.
        progress: called with what is being done, the steps finished and the steps in all.

    >>> images = np.random.default_rng(0).integers(0, 256, (400, 8, 8, 3), np.uint8)
    >>> data = images, images[:, 0, 0, 0] // 128
    >>> brief = {"teacher": "small-student", "teacher_epochs": 1, "epochs": 1, "concepts": 2}
    >>> results = tcr.distill.run(*data, *data, settings=brief, methods=["student"], seeds=[0, 1])
    >>> [(row["method"], row["runs"], row["top1_sd"] < 0.5) for row in results["table"]]
    [('student', 2, True)]
    """
    if np.ndim(seeds) != 1 or not len(seeds):
        raise ValueError(f"`seeds` is {seeds}. Pass at least one in a list, such as [0, 1, 2].")
    seeds = [check_count(seed, "seeds", least=0) for seed in seeds]
    given = teacher is not None and (store is None or not isinstance(teacher, Path))
    store, chosen = store or Store(), settings_of(preset, settings or {})
    data = checked_images(store.origin, train_images, train_labels, test_images, test_labels)
    groups = _variants(methods or list(METHODS), chosen)
    key, names = jax.random.key(0), (chosen.student, chosen.teacher)
    shapes = [eqx.filter_eval_shape(network, name, data.num_classes, key=key) for name in names]
    _check_fit(data, chosen, shapes, {group[0].method for group in groups})
    if given and jax.tree.map(np.shape, teacher) != jax.tree.map(np.shape, shapes[1]):
        raise ValueError(f"`teacher` is no {names[1]} network for these classes. Check `settings`.")
    store.open()
    trials = sum(len(group) for group in groups if len(group) > 1)
    _warn_if_long(data, chosen, shapes, len(groups) * len(seeds) + trials, teacher is None)

    experiment = Experiment(Trainer(data, chosen, store, progress or quiet), teacher)
    variants, validation = experiment.choose(groups, seeds[0])
    runs = [experiment.students(variants, seed) for seed in seeds]
    table = [_row(variant, own) for variant, *own in zip(variants, *runs, strict=True)]
    own_scores = experiment.score(experiment.teacher)
    concepts = experiment.concept_sets[chosen.concepts[0]]
    codes = concepts.dictionary.encode(experiment.crop_features)
    return {
        "rows": {"train": len(data.train_labels), "test": len(data.test_labels)},
        "preset": preset,
        "settings": dataclasses.asdict(chosen),
        "seeds": seeds,
        "teacher": {"file": str(experiment.teacher_path)} | own_scores,
        "table": table,
        "runs": [run for of_seed in runs for run in of_seed],
        "validation": validation,
        "notes": [f"Reused {experiment.reused} finished runs."] if experiment.reused else [],
        "warnings": _warnings(table, own_scores, preset),
        "networks": experiment.networks,
        "top_crops": top_crops(data.train_images[experiment.cropped], codes),
        "teacher_tcr": concepts.described,
    }


class Experiment:
    """Loads or trains the teacher. Whatever the store already holds is not made again."""

    def __init__(self, trainer: Trainer, teacher: Network | Path | None) -> None:
        data, settings, store, progress, _ = trainer
        self.data, self.settings, self.store, self.progress = data, settings, store, progress
        self.rows, self.reused = np.arange(len(data.train_labels)), 0
        classes = np.array(data.num_classes)
        self.data_tag = store.digest(data.train_images, data.train_labels, classes)
        self.teacher_path = Path("teacher")
        if not isinstance(teacher, Network):
            self.teacher_path = teacher or self._train_teacher(trainer)
            teacher = store.load_network(self.teacher_path, settings.teacher, data.num_classes)
        self.teacher, self.trainer = teacher, trainer._replace(teacher=teacher)
        self.networks = {str(self.teacher_path): teacher}
        self.tag = store.digest(*jax.device_get(jax.tree.leaves(teacher)), np.array(self.data_tag))
        progress("the teacher's features", 0, 1)
        self.features = [predict(teacher, x)[1] for x in (data.train_images, data.test_images)]
        if diverged(teacher) or not np.isfinite(self.features[0]).all():
            raise ValueError(
                f"The teacher {self.teacher_path} is not finite. If it was trained here, lower "
                "teacher_learning_rate with --set."
            )
        self.cropped = np.random.default_rng(SEED).permutation(self.rows)[: settings.crop_images]
        self.concept_sets = {count: self._concept_set(count) for count in settings.concepts}

    def _train_teacher(self, trainer: Trainer) -> Path:
        own = self.settings.picked("teacher", "teacher_epochs", "teacher_learning_rate")
        path = self.store.path("teacher", self.data_tag, own | self.settings.picked(*SHARED))
        if path not in self.store:
            as_student = dict(zip(STUDENT, own.values(), strict=True))
            trainer = trainer._replace(settings=dataclasses.replace(self.settings, **as_student))
            trainer.train("teacher", {path: Objective("student")}, self.rows, SEED)
        return path

    @functools.cached_property
    def crop_features(self) -> np.ndarray:
        """Shape (images, grid², d), for the train images in `cropped`."""
        parts = []
        for start in range(0, len(self.cropped), IMAGES_AT_ONCE):
            self.progress("the teacher's features of crops", start, len(self.cropped))
            images = self.data.train_images[self.cropped[start : start + IMAGES_AT_ONCE]]
            cut = np.asarray(crops(images, self.settings.grid))
            features = predict(self.teacher, cut.reshape(-1, *images.shape[1:]))[1]
            parts.append(features.reshape(*cut.shape[:2], -1))
        return np.concatenate(parts)

    def _concept_set(self, count: int) -> ConceptSet:
        settings = self.settings.picked("grid", "crop_images")
        path = self.store.path(f"concepts-k{count}", self.tag, settings)
        if path not in self.store:
            self.store.save(path, discover(self.crop_features, count, key=jax.random.key(SEED)))
        dictionary = self.store.load(path)
        train, test = (np.asarray(dictionary.encode(rows)) for rows in self.features)
        described = describe(self.features[0], train, MSE(adjusted=self.settings.adjusted))
        return ConceptSet(path, dictionary, train, test, described)

    @property
    def rips_path(self) -> Path:
        names = "rips_passes", "rips_clouds", "rips_epochs", "batch", "shift"
        return self.store.path("ripsnet", self.tag, self.settings.picked(*names))

    @functools.cached_property
    def rips_net(self) -> RipsNet:
        settings, images = self.settings, self.data.train_images
        if self.rips_path not in self.store:
            self.progress("TopKD's RipsNet", 0, 1)
            random = np.random.default_rng(SEED)
            features = [
                forward(self.teacher, batch).features
                for _ in range(settings.rips_passes)
                for _, batch in augmented_batches(images, self.rows, settings, random)
            ]
            sizes = settings.batch, settings.rips_clouds, settings.rips_epochs
            self.store.save(self.rips_path, fit_rips_net(np.concatenate(features), *sizes, SEED))
        like = rips_net(self.features[0].shape[1], jax.random.key(SEED))
        return self.store.load(self.rips_path, like)

    def students(self, variants: list[Variant], seed: int, validating: bool = False) -> list[Score]:
        """Scores on the test rows; if `validating`, on a tenth of the train rows, held out."""
        data, settings, rows, held_out = self.data, self.settings, self.rows, None
        if validating:
            split = draw_split([data.train_labels], len(rows), SEED, shares=VALIDATION_SHARES)
            rows, held_out = rows[split == 0], rows[split == 1]
            if not len(held_out) or len(rows) < settings.batch:
                raise ValueError(f"{data.origin} has too few images to choose β on. Give one β.")
        stage = f"validation-seed{seed}" if validating else f"seed{seed}"
        paths = {self._path(variant, stage): variant for variant in variants}
        new = {path: self._objective(v) for path, v in paths.items() if path not in self.store}
        self.reused += len(paths) - len(new)
        title = "choosing β" if validating else f"students of seed {seed}"
        self.trainer.train(title, new, rows, seed)

        scores: list[Score] = []
        for path, variant in paths.items():
            self.progress(f"{title}: scoring", len(scores), len(paths))
            student = self.store.load_network(path, settings.student, data.num_classes)
            self.networks[str(path)], figures = student, self.score(student, held_out)
            scores.append(variant._asdict() | {"seed": seed, "file": str(path)} | figures)
        return scores

    def _path(self, variant: Variant, stage: str) -> Path:
        settings = self.settings.picked(*STUDENT, *SHARED)
        causes = [self.data_tag if variant.method == "student" else self.tag]
        if variant.concepts is not None:
            causes.append(self.concept_sets[variant.concepts].path.name)
            settings |= self.settings.picked("bank", "adjusted")
        if variant.method == "topkd":
            causes.append(self.rips_path.name)
        return self.store.path(f"{variant.method}-{stage}", variant, settings, causes)

    def _objective(self, variant: Variant) -> Objective:
        method, beta, count = variant
        if count is None:
            return Objective(method, beta, self.rips_net if method == "topkd" else None)
        concepts = self.concept_sets[count]
        return Objective(method, beta, concepts.described, concepts.train_codes)

    def score(self, network: Network, held_out: np.ndarray | None = None) -> Score:
        """Top-1, and the recoverability of each concept set. Both are `None` after divergence."""
        data, fitted = self.data, self.rows
        images, labels = data.test_images, data.test_labels
        if held_out is not None:
            images, labels = data.train_images[held_out], data.train_labels[held_out]
            fitted = np.setdiff1d(fitted, held_out)
        train_features = predict(network, data.train_images[fitted])[1]
        logits, features = predict(network, images)
        bounded = all(np.abs(part).max() < LARGEST_FEATURE for part in (train_features, features))
        if diverged(network) or not bounded:
            return {"top1": None, "recoverability": dict.fromkeys(map(str, self.concept_sets))}

        def recovered(concepts: ConceptSet) -> float:
            wanted = concepts.test_codes if held_out is None else concepts.train_codes[held_out]
            known = concepts.train_codes[fitted]
            return float(recoverability(train_features, known, features, wanted))

        return {
            "top1": float((logits.argmax(axis=1) == labels).mean()),
            "recoverability": {str(k): recovered(one) for k, one in self.concept_sets.items()},
        }

    def choose(self, groups: list[list[Variant]], seed: int) -> tuple[list[Variant], list[Score]]:
        """One variant from each group, and the validation scores of all that competed."""
        contested = [variant for group in groups if len(group) > 1 for variant in group]
        if not contested:
            return [group[0] for group in groups], []
        tried = [Variant("kd"), *contested]
        scores = dict(zip(tried, self.students(tried, seed, validating=True), strict=True))
        chosen = []
        for group in groups:
            concepts = group[0].concepts or self.settings.concepts[0]
            rivals = [scores[variant] for variant in group if variant in contested]
            chosen.append(group[best_of(rivals, scores[tried[0]], concepts) if rivals else 0])
        return chosen, [s | {"chosen": v in chosen and v in contested} for v, s in scores.items()]


def best_of(scores: list[Score], kd: Score, concepts: int) -> int:
    """The most recoverable whose top-1 is within a point of KD's, or else the most accurate."""

    def merit(index: int) -> tuple[int, float]:
        top1 = scores[index]["top1"]
        if top1 is None:
            return 0, 0.0
        if round(top1 - (kd["top1"] or 0) + TOP1_SLACK, 9) < 0:
            return 1, top1
        return 2, scores[index]["recoverability"][str(concepts)]

    return max(range(len(scores)), key=merit)


def _variants(methods: Sequence[str], settings: Settings) -> list[list[Variant]]:
    """For each row of the table, its candidates."""
    names = list(dict.fromkeys(name.lower() for name in methods))
    if unknown := [name for name in names if name not in METHODS]:
        raise ValueError(f"There is no method {unknown[0]!r}. Use any of: {', '.join(METHODS)}.")
    return [
        [Variant(name, beta, concepts) for beta in settings.betas(name, concepts)]
        for name in names
        for concepts in (settings.concepts if name == "tcr" else [None])
    ]


def _check_fit(data: Images, settings: Settings, shapes: list[Network], methods: set[str]) -> None:
    """Refuse now what would otherwise fail once the teacher has been trained."""
    count, side = len(data.train_labels), min(data.train_images.shape[1:3])
    if count < settings.batch:
        raise ValueError(f"{data.origin} has only {count} train images. Lower batch with --set.")
    if side <= settings.grid:
        raise ValueError(f"{data.origin} has images of side {side}. Lower grid with --set.")
    later_rows = count // settings.batch * settings.batch * settings.epochs
    if "tcr" in methods and (settings.epochs == 1 or later_rows < settings.bank):
        raise ValueError(
            "TCR's term would never start: the first epoch only fills the bank, which must be "
            "full. Raise epochs or lower bank with --set."
        )
    if "fitnet" in methods:
        outputs = (jax.eval_shape(forward, one, data.train_images[:1]) for one in shapes)
        jax.eval_shape(regressor, *outputs, jax.random.key(0))


def _warn_if_long(
    data: Images, settings: Settings, shapes: Any, runs: int, trains_teacher: bool
) -> None:
    if jax.default_backend() != "cpu":
        return
    costs: Any = (forward.lower(one, data.train_images[:1]).cost_analysis() for one in shapes)
    student, teacher = (cost["flops"] for cost in costs)
    # A training step costs about three forward passes.
    per_image = settings.epochs * (3 * student * runs + teacher)
    if trains_teacher:
        per_image += settings.teacher_epochs * 3 * teacher
    hours = per_image * len(data.train_labels) / CPU_FLOPS / 3600
    if hours > LONG_HOURS:
        span = f"{hours / 24:.0f} days" if hours > 48 else f"{hours:.0f} hours"
        warn(
            f"JAX sees no accelerator, and on a CPU this is roughly {span} of work from the start. "
            "Press Ctrl-C and use an accelerator, fewer epochs or --preset small."
        )


def _row(variant: Variant, runs: Sequence[Score]) -> dict[str, Any]:
    """A variant's mean and standard deviation over the seeds that did not diverge."""
    finished = [run for run in runs if run["top1"] is not None]
    row = variant._asdict() | {"runs": len(finished), "diverged": len(runs) - len(finished)}
    for suffix, least, summarise in (("", 1, np.mean), ("_sd", 2, lambda v: np.std(v, ddof=1))):
        enough = len(finished) >= least
        row[f"top1{suffix}"] = float(summarise([r["top1"] for r in finished])) if enough else None
        row[f"recoverability{suffix}"] = {
            k: float(summarise([r["recoverability"][k] for r in finished])) if enough else None
            for k in runs[0]["recoverability"]
        }
    return row


def _warnings(table: list[dict[str, Any]], teacher: Score, preset: str) -> list[str]:
    found = [
        f"{row['method']} diverged in {row['diverged']} runs. Lower its β or learning_rate."
        for row in table
        if row["diverged"]
    ]
    alone = [row["top1"] for row in table if row["method"] == "student" and row["runs"]]
    if alone and teacher["top1"] <= alone[0]:
        found.append("The teacher is no more accurate than a student trained alone.")
    if preset == "small":
        found.append("The small preset is not the paper's scale: do not compare their figures.")
    return found
