"""Read the cells of a label column: one spelling for each class, numbers as numbers, gaps."""

import dataclasses
from typing import Any

import numpy as np

from tcrjax.core import (
    MOST_CLASSES,
    CellError,
    Labels,
    class_key,
    encode,
    few_whole_values,
    folded,
    is_gap,
    is_number,
    shown,
)
from tcrjax.core._labels import PADDING, Kind
from tcrjax.core._words import ANSWERS, MISSING_TEXT

from ._cells import as_matrix


def tidy(values: np.ndarray, name: str, kind: Kind | None) -> tuple[np.ndarray, np.ndarray]:
    """The values with text read and spelled in one way, and the rows that have none."""
    if values.dtype.kind == "U" and values.ndim == 1:
        if kind == "classes" or not len(values) or not values[0].startswith("["):
            return _from_text(values, name, kind)
        values = as_matrix(values)
    if values.dtype.kind in "Ubiu":
        return values, np.zeros(len(values), bool)
    if values.dtype.kind in "cmM" or values.dtype.names:
        raise CellError(0, f"a {values.dtype}", "Give numbers or text.")
    values = values.astype(float)
    return values, ~np.isfinite(values).reshape(len(values), -1).all(axis=1)


def _from_text(values: np.ndarray, name: str, kind: Kind | None) -> tuple[np.ndarray, np.ndarray]:
    found, first, rows = np.unique(values, return_index=True, return_inverse=True)
    words = [word.strip() for word in found.tolist()]
    keys = [class_key(word) for word in words]
    number = np.array([is_number(word) for word in words], bool)
    empty = np.isin(keys, MISSING_TEXT)
    gap = np.array([is_gap(word) for word in words], bool)
    text = ~number & ~gap
    if number.any() and not text.any():
        words = [word if fine else "0" for word, fine in zip(words, number, strict=True)]
        whole = all(word.lstrip("+-").isdigit() for word in words)
        if not whole or max(map(len, words)) < 19:  # longer ones identify, and would be rounded
            return np.array(words).astype(np.int64 if whole else float)[rows], gap[rows]
    if kind != "classes" and (gap | np.isin(keys, list(ANSWERS))).all():
        if kind == "continuous":
            return np.array([ANSWERS.get(key) == "yes" for key in keys])[rows], gap[rows]
        keys, number = [ANSWERS.get(key, key) for key in keys], np.zeros_like(number)
        if set(map(folded, words)) - {"true", "false"}:
            words = keys
    if text.any() and (kind == "continuous" or (kind is None and number.any())):
        stray = text if kind or text[rows].sum() <= number[rows].sum() else number
        row = stray[rows].argmax()
        found_there = f"{shown(values[row])} among {'numbers' if stray is text else 'text'}"
        raise CellError(row, found_there, f"Mend it, or if it is a class, write {name}:classes.")
    spelling: dict[str, str] = {}
    for index in np.argsort(first):
        spelling.setdefault(keys[index], words[index])
    spelled = np.array([spelling[key] for key in keys], str)
    return spelled[rows], (empty if kind == "classes" else gap)[rows]


def check_gaps(raw: np.ndarray, missing: np.ndarray, name: str, skip: Any) -> None:
    """`skip` is whether a label may be missing, for all rows or for each."""
    missing = missing if missing.all() else missing & ~np.asarray(skip)
    if not missing.any():
        return
    row = missing.argmax()
    cell = str(raw[row]).strip() if raw.ndim == 1 else ""
    mend = "No row has one: name another column."
    if not missing.all():
        mend = f"Mend it, or leave out such rows ({missing.sum()} here) with --missing skip."
    if raw.dtype.kind == "U" and folded(cell) not in MISSING_TEXT:
        mend += f" If it is a class, write {name}:classes."
    raise CellError(row, "a missing label" + f" ({cell})" * bool(cell), mend)


def as_labels(raw: np.ndarray, name: str, kind: Kind | None, skip: Any) -> Labels:
    """Floats that take a few whole values, such as 0.0 and 1.0, are classes unless `kind` says."""
    values, missing = tidy(raw, name, kind)
    floats = values.dtype.kind == "f"
    if values.ndim > 1:
        if values.ndim > 2 or kind == "classes" or not (floats or kind):
            mend = f"Give one class per row, or for several components write {name}:continuous."
            raise CellError(0, f"shape {values.shape[1:]}", mend)
    elif floats and kind != "continuous":
        found = np.unique(values[~missing])
        whole = (found % 1 == 0).all() if kind else few_whole_values(values[~missing])
        if whole and (abs(found) < 2**53).all():
            values = np.where(missing, 0, values).astype(int)
    if values.dtype.kind == "i" and kind != "continuous":
        missing = missing | (values == PADDING)
    check_gaps(raw, missing, name, skip)
    known: Any = ~missing if values.ndim == 1 else np.broadcast_to(~missing[:, None], values.shape)
    try:
        kind = kind or ("continuous" if values.dtype.kind == "f" else "classes")
        labels = encode(values, name, kind, used=known)
    except ValueError as error:
        mend = f"If it is a quantity, write {name}:continuous."
        count = len(np.unique(values))
        why = f"over the limit of {MOST_CLASSES}" if count > MOST_CLASSES else "like an identifier"
        raise CellError(
            -1,
            f"{count} classes in {len(values)} rows, {why}",
            "Name another column." if values.dtype.kind == "U" else mend,
        ) from error
    if values.dtype.kind == "U":
        labels = _ordered_without_case(labels)
    return dataclasses.replace(labels, known=known) if missing.any() else labels


def _ordered_without_case(labels: Labels) -> Labels:
    """So that how a class happens to be capitalised changes no result."""
    classes = tuple(sorted(labels.classes or (), key=folded))
    position = {name: code for code, name in enumerate(classes)}
    codes: Any = np.array([*(position[name] for name in labels.classes or ()), -1], np.int32)
    return Labels(codes[labels.values], None, classes)
