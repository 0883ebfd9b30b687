"""Read the cells of a label column: numbers as numbers, and gaps. `encode` decides their kind."""

import dataclasses
from typing import Any

import numpy as np

from tcrjax.core import (
    ANSWERS,
    MISSING_TEXT,
    MOST_CLASSES,
    PADDING,
    AmbiguousLabelError,
    CellError,
    Kind,
    Labels,
    encode,
    folded,
    is_gap,
    is_number,
    shown,
)

from ._cells import as_matrix


def tidy(values: np.ndarray, name: str, kind: Kind | None) -> tuple[np.ndarray, np.ndarray]:
    """The values with numbers read from text, and the rows that have none."""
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
    found, rows = np.unique(values, return_inverse=True)
    words = [word.strip() for word in found.tolist()]
    keys = [folded(word) for word in words]
    number = np.array([is_number(word) for word in words], bool)
    gap = np.array([is_gap(word) for word in words], bool)
    text = ~number & ~gap
    if number.any() and not text.any():
        numerals = [word if fine else "0" for word, fine in zip(words, number, strict=True)]
        if kind == "continuous" or not all(word.lstrip("+-").isdigit() for word in numerals):
            return np.array(numerals).astype(float)[rows], gap[rows]
        # Codes stay text if as numbers they would be rounded, or merged as 007 and 7 are.
        codes = set(np.array(words)[number].tolist())
        if max(map(len, codes)) < 19 and len(set(map(int, codes))) == len(codes):
            return np.array(numerals).astype(np.int64)[rows], gap[rows]
    if kind == "continuous" and (gap | np.isin(keys, list(ANSWERS))).all():
        return np.array([ANSWERS.get(key) == "yes" for key in keys])[rows], gap[rows]
    if text.any() and (kind == "continuous" or (kind is None and number.any())):
        stray = text if kind or text[rows].sum() <= number[rows].sum() else number
        row = stray[rows].argmax()
        found_there = f"{shown(values[row])} among {'numbers' if stray is text else 'text'}"
        raise CellError(row, found_there, f"Mend it, or if it is a class, write {name}:classes.")
    missing = np.isin(keys, MISSING_TEXT) if kind == "classes" else gap
    return np.array(words, str)[rows], missing[rows]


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
    """A column's labels, with each refusal worded for a file."""
    values, missing = tidy(raw, name, kind)
    floats = values.dtype.kind == "f"
    if values.ndim > 1 and (values.ndim > 2 or kind == "classes" or not (floats or kind)):
        mend = f"Give one class per row, or for several components write {name}:continuous."
        raise CellError(0, f"shape {values.shape[1:]}", mend)
    if kind != "continuous" and (values.dtype.kind == "i" or (floats and kind)):
        missing = missing | (values == PADDING)
    check_gaps(raw, missing, name, skip)
    known: Any = ~missing if values.ndim == 1 else np.broadcast_to(~missing[:, None], values.shape)
    try:
        labels = encode(values, name, kind, used=known)
    except AmbiguousLabelError as error:
        mend = error.advice(f"{name}:classes", f"{name}:continuous")
        raise CellError(-1, error.found, mend) from error
    except ValueError as error:
        mend = f"If it is a quantity, write {name}:continuous."
        count = len(np.unique(values))
        why = f"over the limit of {MOST_CLASSES}" if count > MOST_CLASSES else "like an identifier"
        raise CellError(
            -1,
            f"{count} classes in {len(values)} rows, {why}",
            "Name another column." if values.dtype.kind == "U" else mend,
        ) from error
    return dataclasses.replace(labels, known=known) if missing.any() else labels
