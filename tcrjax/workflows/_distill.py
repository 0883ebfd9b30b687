"""Distil a teacher into students by several methods, and tabulate what each one recovers."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax import report, transfer
from tcrjax.data import Images, write_files
from tcrjax.report import plain

from ._distill_checks import check_fit, warn_if_long
from ._distill_protocol import Protocol, protocol_of
from ._distill_students import Score, Students, Variant
from ._distill_teacher import Teacher
from ._distill_train import FORMAT
from ._output import Progress, as_json, prepare_folder, quiet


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
    check_fit(data, protocol, {group[0].method for group in groups})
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
