"""Distil a teacher into students by several methods, and tabulate what each one recovers."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tcrjax.core import check_count

from ._experiment import Experiment, Score, Variant
from ._images import Images, checked_images, top_crops
from ._methods import METHODS, regressor
from ._networks import Network, forward, network
from ._settings import Settings, settings_of
from ._training import Store, Trainer

CPU_FLOPS = 1e11  # what convolutions reach on a few cores
LONG_HOURS = 3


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
    progress: Callable[[str, int, int], None] | None = None,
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

    experiment = Experiment(Trainer(data, chosen, store, progress or (lambda *_: None)), teacher)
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
    data: Images, settings: Settings, shapes: Any, runs: int, no_teacher: bool
) -> None:
    if jax.default_backend() != "cpu":
        return
    costs: Any = (forward.lower(one, data.train_images[:1]).cost_analysis() for one in shapes)
    student, teacher = (cost["flops"] for cost in costs)
    # A training step costs about three forward passes.
    per_image = settings.epochs * (3 * student * runs + teacher)
    per_image += no_teacher * settings.teacher_epochs * 3 * teacher
    hours = per_image * len(data.train_labels) / CPU_FLOPS / 3600
    if hours > LONG_HOURS:
        span = f"{hours / 24:.0f} days" if hours > 48 else f"{hours:.0f} hours"
        warnings.warn(
            f"JAX sees no accelerator, and on a CPU this is roughly {span} of work from the start. "
            "Press Ctrl-C and use an accelerator, fewer epochs or --preset small.",
            stacklevel=3,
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
