"""Judge an edit that was made elsewhere, and write its metrics and report."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import report
from tcrjax.core import Progress, folded, plain, quiet, row_identities
from tcrjax.data import (
    DEFAULT_FEATURES,
    FeatureRequest,
    Features,
    Table,
    check_order,
    listed,
    matched,
    matching,
)
from tcrjax.datasets import TEST, Dataset
from tcrjax.judging import sampled, scorecard

from ._columns import Columns, features_note, load_dataset, require_room, streamed
from ._fitted import require_held_out
from ._output import Options, about, verdicts, where_the_rest_is, write_outputs

UNSEEN = "Every row is scored, since --unseen says that the eraser saw none."


def check(
    table: Table,
    columns: Columns,
    options: Options,
    edited: Table,
    out: Path,
    edited_name: str | None = None,
    score_val: bool = False,
    progress: Progress = quiet,
    unseen: bool = False,
) -> dict[str, Any]:
    """Write `metrics.json` and `report.html`, and return the metrics.

    Only the split's test rows are scored, unless all these rows were `unseen` by the eraser.
    """
    if not unseen:
        require_held_out(table, columns.split, "the split.csv that `tcrjax erase` wrote")
    data = load_dataset(table, columns, None if unseen else options.seed, streams=True)
    if unseen:
        data = data.with_notes(UNSEEN).replace(split=np.full(len(data.features), TEST))
    after, note, others = _edited_features(table, data, edited, edited_name, columns.features)
    own, theirs = row_identities(data.features), row_identities(after.features)
    if np.array_equal(np.sort(own), np.sort(theirs)) and (own != theirs).any():
        raise ValueError(
            f"{edited.origin} holds the rows of {table.origin} in another order, and unedited. "
            "Give --edited the edit of every row, in the same order."
        )
    progress("attacking the features", 0, 1)
    key = jax.random.key(options.seed)
    sample = sampled(data, options.seed)
    chosen = np.searchsorted(data.places, sample.places)
    rows = after.features if after.stream is None else np.asarray(after.stream[chosen])
    card = scorecard(sample, rows, None, key=key, limit=options.limit, score_val=score_val)
    summary = about(data.replace(notes=(*sample.notes, note)), options) | verdicts(card, data, "")
    summary = plain(summary | {"edited": edited.origin, "warnings": card.warnings})
    summary |= report.fields(card, "neighbours", "mixing", "recall") | {"unjudged": others}
    _judge_the_whole_file(summary)
    done = f"Compared {edited.origin} with {table.origin} {where_the_rest_is(out, card.warnings)}."
    summary["headlines"].insert(0, done)
    summary["verdict"] = summary["headlines"] + report.caveats(summary)
    return write_outputs(out, "metrics.json", summary, report.check_page(summary, card.scatter))


def _judge_the_whole_file(summary: dict[str, Any]) -> None:
    """What is passed on is the file, so its unjudged columns overrule its features' verdict."""
    others, overruled, mends = summary["unjudged"], [], []
    held, file = set(map(folded, others)), summary["edited"]
    clean = set(summary["verdicts"].values()) == {"removed"}
    for name, own in summary["verdicts"].items():
        if shown := [part for part in name.split(" & ") if folded(part) in held]:
            verdict, why = "not removed", f"holds {listed(shown)} itself"
            mend = f"write the file without {listed(shown)}"
        elif others and own == "removed":
            verdict = "not measurable"
            why = f"also holds {listed(others)}, which no attacker was given"
            mend = (
                "write the file without those columns, name a key with --on and a task with "
                "--task, or have them attacked too with --edited-features '*'"
            )
        else:
            continue
        summary["verdicts"][name] = summary["scorecard"]["findings"][name]["verdict"] = verdict
        overruled.append(
            f"{name} is {verdict.upper()}: {file} {why}, and the verdict on its features alone is "
            f'"{own}"'
        )
        mends.append(mend)
    if overruled:
        # Features that leak by themselves still need their own mend.
        rest = "." if clean else f"; then {summary['headlines'][-1].removeprefix('Next, ')}"
        summary["headlines"][0] = "; ".join(overruled) + "."
        summary["headlines"][-1] = f"Next, {'; '.join(dict.fromkeys(mends))}{rest}"


def _edited_features(
    original: Table, data: Dataset, edited: Table, name: str | None, usual: str
) -> tuple[Dataset, str, list[str]]:
    """`data` with its edited features, a note of what was read, and the columns left unjudged."""
    if original.key and (edited.find(original.key) or not original.label_files):
        edited = matched(original, edited)
    names, text = data.names.columns, data.encoding is not None and data.encoding.has_text
    parts = [
        *data.concepts,
        data.names.task,
        data.names.given,
        data.names.split,
        data.names.source,
        original.key,
    ]
    found = [edited.find(column) for column in names]
    if name is None and (text or any(found)):
        # An edit of a table may drop columns, add some, or spread one over several.
        added = len(names) > 1 and not all(map(original.find, edited.columns))
        name = "*" if text or added or not all(found) else None
        parts = [column for column in original.file_of if column not in names]
    elif name is None:
        lone = next(iter(edited.columns)) if len(edited.columns) == 1 else None
        name = lone or (DEFAULT_FEATURES if edited.find(DEFAULT_FEATURES) else usual)
    labels = {own for part in parts if part and (own := edited.find(part))}
    if name:
        chosen = FeatureRequest(edited, name, labels, option="--edited-features").choose()
    else:
        chosen = Features(list(filter(None, found)), None)
    count, edited_count = original.count(names[0]), edited.count(chosen.names[0])
    if count != edited_count:
        raise ValueError(
            f"{edited.origin} has {edited_count} rows, but {original.origin} has {count}. Give "
            "--edited the edit of every row, in the same order."
        )
    shape = count, edited.shape(*chosen)[1]
    require_room(edited, 0 if data.stream else count, shape[1])
    both = dataclasses.replace(original, label_files=(*original.label_files, edited))
    check_order(both, {*names, *chosen.names})
    if data.stream is None:
        rows = edited.features(*chosen)
        after = data.replace(features=rows if count == len(data.places) else rows[data.places])
    else:
        after = streamed(edited, chosen, data)
    # Leakage is measured beyond `within_name`, so that column adds nothing to it.
    safe = filter(None, [original.key, data.names.split or "split", data.within_name])
    known = {*chosen.names, *map(edited.find, safe)}
    others = [
        n for n in matching(edited.columns, "*") if n not in known and edited.count(n) == count
    ]
    return after, features_note(edited, shape, chosen, "Edited features"), others
