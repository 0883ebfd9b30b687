"""Distil a teacher into students by several methods, and tabulate what each one recovers."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import report, transfer
from tcrjax.data import Images, write_files

from ._distill_protocol import Protocol, protocol_of
from ._distill_students import Score, Students, Variant
from ._distill_teacher import Teacher
from ._distill_train import FORMAT
from ._output import Progress, as_json, plain, prepare_folder, quiet

CPU_FLOPS = 1e11  # what convolutions reach on a few cores
LONG_HOURS = 3


def distill(
    data: Images,
    preset: str,
    settings: Mapping[str, Any],
    methods: Sequence[str],
    seeds: Sequence[int],
    teacher_file: Path | None,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `results.json`, `concepts.png` and `report.html`, and return the results.

    Networks and checkpoints are kept in `out/runs`, and reused while what made them is the same.
    """
    protocol = protocol_of(preset, settings)
    groups = _variants(methods or list(transfer.METHODS), protocol)
    _check_fit(data, protocol, groups)
    prepare_folder(out / "runs")
    trials = sum(len(group) for group in groups if len(group) > 1)
    warn_if_long(data, protocol, len(groups) * len(seeds) + trials, teacher_file is None)

    teacher = Teacher(teacher_file, data, protocol, out / "runs", progress)
    students = Students(teacher, {k: teacher.concept_set(k) for k in protocol.concepts})
    chosen, validation = students.choose(groups, seeds[0])
    runs = [students.run(chosen, seed) for seed in seeds]
    table = [_row(variant, own) for variant, *own in zip(chosen, *runs, strict=True)]
    own_scores = students.score(teacher.network)
    summary = plain(
        {
            "format": FORMAT,
            "file": data.origin,
            "rows": {"train": len(data.train_labels), "test": len(data.test_labels)},
            "preset": preset,
            "settings": dataclasses.asdict(protocol),
            "seeds": list(seeds),
            "teacher": {"file": str(teacher.path)} | own_scores,
            "table": table,
            "runs": [run for of_seed in runs for run in of_seed],
            "validation": validation,
            "notes": [f"Reused {students.reused} finished runs."] if students.reused else [],
            "warnings": _warnings(table, own_scores, preset),
        }
    )
    concepts = students.concept_sets[protocol.concepts[0]]
    codes = concepts.dictionary.encode(teacher.crop_features)
    crops = transfer.top_crops(data.train_images[teacher.cropped], codes)
    write_files(
        {
            out / "results.json": as_json(summary).encode(),
            out / "concepts.png": report.top_crops_png(crops),
            out / "report.html": report.distill_page(summary, crops, concepts.described).encode(),
        }
    )
    return summary


def _variants(methods: Sequence[str], protocol: Protocol) -> list[list[Variant]]:
    """For each row of the table, its candidates."""
    names = list(dict.fromkeys(name.lower() for name in methods))
    if unknown := [name for name in names if name not in transfer.METHODS]:
        raise ValueError(
            f"There is no method {unknown[0]!r}. Use any of: {', '.join(transfer.METHODS)}."
        )
    return [
        [Variant(name, beta, concepts) for beta in protocol.betas(name)]
        for name in names
        for concepts in (protocol.concepts if name == "tcr" else [None])
    ]


def _shapes(architecture: str, data: Images) -> transfer.Network:
    build = functools.partial(transfer.network, architecture, data.num_classes)
    return jax.eval_shape(build, key=jax.random.key(0))


def _check_fit(data: Images, protocol: Protocol, groups: list[list[Variant]]) -> None:
    """Refuse now what would otherwise fail once the teacher has been trained."""
    count, side = len(data.train_labels), min(data.train_images.shape[1:3])
    if count < protocol.batch:
        raise ValueError(f"{data.origin} has only {count} train images. Lower batch with --set.")
    if side <= protocol.grid:
        raise ValueError(f"{data.origin} has images of side {side}. Lower grid with --set.")
    methods = {group[0].method for group in groups}
    later_rows = count // protocol.batch * protocol.batch * protocol.epochs
    if "tcr" in methods and (protocol.epochs == 1 or later_rows < protocol.bank):
        raise ValueError(
            "TCR's term would never start: the first epoch only fills the bank, which must be "
            "full. Raise epochs or lower bank with --set."
        )
    if "fitnet" in methods:
        networks = (_shapes(name, data) for name in (protocol.student, protocol.teacher))
        start = functools.partial(transfer.start_learner, "fitnet")
        jax.eval_shape(start, *networks, data.train_images[:1], None, jax.random.key(0))


def warn_if_long(data: Images, protocol: Protocol, students: int, trains_teacher: bool) -> None:
    if jax.default_backend() != "cpu":
        return
    student, teacher = (
        transfer.teach.lower(_shapes(name, data), data.train_images[:1]).cost_analysis()["flops"]
        for name in (protocol.student, protocol.teacher)
    )
    # A training step costs about three forward passes.
    per_image = protocol.epochs * (3 * student * students + teacher)
    per_image += trains_teacher * protocol.teacher_epochs * 3 * teacher
    hours = per_image * len(data.train_labels) / CPU_FLOPS / 3600
    if hours > LONG_HOURS:
        span = f"{hours / 24:.0f} days" if hours > 48 else f"{hours:.0f} hours"
        warnings.warn(
            f"JAX sees no accelerator, and on a CPU this is roughly {span} of work from the start. "
            "Press Ctrl-C and use an accelerator, fewer epochs or --preset small.",
            stacklevel=2,
        )


def _row(variant: Variant, runs: Sequence[Score]) -> dict[str, Any]:
    """A variant's mean and standard deviation over the seeds that did not diverge."""
    finished = [run for run in runs if run["top1"] is not None]
    row = variant._asdict() | {"runs": len(finished), "diverged": len(runs) - len(finished)}
    for suffix, least, summarise in (("", 1, np.mean), ("_sd", 2, lambda v: np.std(v, ddof=1))):
        enough = len(finished) >= least
        row[f"top1{suffix}"] = summarise([run["top1"] for run in finished]) if enough else None
        row[f"recoverability{suffix}"] = {
            k: summarise([run["recoverability"][k] for run in finished]) if enough else None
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
