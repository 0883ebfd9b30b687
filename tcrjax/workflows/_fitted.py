"""Find in a file the columns that a saved eraser was fitted on."""

from pathlib import Path
from typing import Any

from tcrjax.core import folded
from tcrjax.data import USUAL, Features, Table, named_columns, unnumbered
from tcrjax.frames import Column, Encoding, few


def fitted_features(
    table: Table, saved: Path, eraser: Any, notes: dict[str, Any], wanted: str | None
) -> Features:
    """They are matched by name. `wanted` may name others, which then stand for them in order."""
    noted, width = notes.get("feature_columns", []), eraser.widths[-1]
    # Format 1 has the names only among its notes.
    encoding = eraser.encoding or (Encoding(tuple(map(Column, noted))) if noted[1:] else None)
    named = [*notes.get("concepts", []), notes.get("task"), notes.get("given")]
    labels = [table.find(name) or name for name in named if name]

    def has(name: str) -> bool:
        return bool(table.find(name) or table.find(f"{name}_0"))

    if encoding is None:
        usual = noted[0] if noted and has(noted[0]) else USUAL
        names = named_columns(table, wanted or usual, labels)[0]
    elif wanted is None and (any(map(table.find, encoding.inputs)) or not has(USUAL)):
        names = encoding.among(list(table.homes), table.origin)
    else:
        names, _, exact = named_columns(table, wanted or USUAL, labels)
        if not _stand_in(names, encoding.inputs, exact):
            names = encoding.among(names, f"What --features takes from {table.origin}")
    if encoding and encoding.has_text and len(names) == len(encoding.inputs):
        return Features(names, encoding)
    if (found := table.shape(names)[1]) != width:
        raise ValueError(
            f"{table.origin} has features of width {found}, but {saved} was fitted on {width}"
            + (f", from {few(encoding.inputs)}" if encoding else "")
            + ". Give it features from the same encoder, or name other columns with --features."
        )
    return Features(
        names, eraser.encoding if encoding and len(names) == len(encoding.inputs) else None
    )


def erased_concepts(eraser: Any, notes: dict[str, Any]) -> list[str]:
    """The names that a saved eraser has for its concepts, and for the parts of an intersection."""
    judged = getattr(eraser, "judgement", None)
    names = [*notes.get("concepts", ()), *(judged.concepts if judged else ())]
    return list(dict.fromkeys(part for name in names for part in (name, *name.split(" & "))))


def _stand_in(names: list[str], inputs: list[str], exact: set[str]) -> bool:
    """Whether the user or their numbers ordered these columns, and no name says otherwise."""
    own, theirs = list(map(folded, names)), list(map(folded, inputs))
    shared = set(own) & set(theirs)
    if not shared:
        return exact >= set(unnumbered(names))
    in_place = sum(one == other for one, other in zip(own, theirs, strict=False))
    return exact >= set(names) and len(own) == len(theirs) and in_place == len(shared)
