"""Turn the cells of one column, NumPy's or Arrow's, into an array, features or labels."""

import dataclasses
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tcrjax.core import (
    ANSWERS,
    MISSING_TEXT,
    MOST_CLASSES,
    NUMBER,
    PADDING,
    AmbiguousLabelError,
    CellError,
    Kind,
    Labels,
    as_array,
    as_numbers,
    encode,
    folded,
    is_gap,
    parse_cells,
    shown,
)

Cells = Any  # a NumPy or an Arrow array
TRUTHS = {"false", "true"}


def is_text(cells: Cells) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def plain_arrow(cells: Cells) -> pa.Array:
    """One Arrow array, without chunks, dictionary or extension type."""
    if isinstance(cells, np.ndarray):
        if cells.ndim > 1:
            inner = plain_arrow(cells.reshape(-1, *cells.shape[2:]))
            return pa.FixedSizeListArray.from_arrays(inner, cells.shape[1])
        if cells.dtype.kind == "S":
            return pa.array(as_numpy(cells))
        # Arrow has neither bfloat16, whose kind is "V", nor another byte order.
        return pa.array(
            as_array(cells).astype("f" if cells.dtype.kind == "V" else cells.dtype.str[1:])
        )
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    return cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells


def as_numpy(cells: Cells) -> np.ndarray:
    """Lists become an axis. A gap is NaN among floats; any other column with gaps becomes text."""
    if isinstance(cells, np.ndarray):
        try:
            return np.strings.decode(cells, "utf-8") if cells.dtype.kind == "S" else cells
        except UnicodeError as error:
            raise CellError(-1, "bytes that are not UTF-8", "Save it as text.") from error
    cells = plain_arrow(cells)
    if hasattr(cells.type, "value_type"):
        return _stacked(cells, as_numpy)
    whole = pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type)
    if pa.types.is_floating(cells.type) or (whole and not cells.null_count):
        return cells.to_numpy(zero_copy_only=False)
    try:
        return np.array(cells.cast(pa.string()).fill_null("").to_pylist(), str)
    except pa.ArrowException as error:
        raise CellError(0, f"a {cells.type}", "Name a column of numbers or text.") from error


def as_texts(cells: Cells) -> list[str]:
    cells = plain_arrow(cells)
    if not is_text(cells):
        raise CellError(0, f"a {cells.type}", "Name a column of text.")
    texts = cells.to_pylist()
    for row, text in enumerate(texts):
        if not (text and text.strip()):
            raise CellError(row, "no text")
    return texts


def as_matrix(cells: Cells) -> np.ndarray:
    """Finite numbers of shape (rows, width), in float32 or wider."""
    values = _numbers(cells)
    if values.ndim > 2 or not values.size:
        raise CellError(
            0, f"shape {values.shape[1:]}", "Give one vector per row: pool or flatten other axes."
        )
    if values.dtype.kind in "cmM" or values.dtype.names:
        raise CellError(0, f"a {values.dtype}", "Give real numbers.")
    matrix = as_numbers(values.reshape(len(values), -1), "features", keep_wide=True)
    matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)
    if not (finite := np.isfinite(matrix).all(axis=1)).all():
        raise CellError(finite.argmin(), "a gap, NaN or infinity")
    return matrix


def holds_vectors(cells: Cells) -> bool:
    if isinstance(cells, np.ndarray) and cells.dtype.kind not in "SU":
        return cells[:1].size > 1
    first = plain_arrow(cells[:1])
    listing = is_text(first) and re.match(rf"\s*\[\s*{NUMBER}[\s,][^)]*$", first[0].as_py() or "")
    return bool(listing) or pa.types.is_nested(first.type)


def as_values(cells: Cells) -> np.ndarray:
    """What an `Encoding` reads: a matrix for vectors, and else one number or text for each row."""
    if holds_vectors(cells):
        return as_matrix(cells)
    if isinstance(cells, np.ndarray):
        return as_array(as_numpy(cells)).reshape(len(cells))
    return plain_arrow(cells).to_numpy(zero_copy_only=False)


def _numbers(cells: Cells) -> np.ndarray:
    if isinstance(cells, np.ndarray) and cells.dtype.kind not in "SU":
        return cells
    cells = plain_arrow(cells)
    if hasattr(cells.type, "value_type"):
        return _stacked(cells, _numbers)
    if not is_text(cells):
        return _numbers(as_numpy(cells))
    text = pc.utf8_trim_whitespace(cells.cast(pa.large_string()).fill_null(""))
    if len(text) and text[0].as_py().startswith("["):  # a list, as pandas writes one to CSV
        if (open_ended := pc.index(pc.ends_with(text, "]"), False).as_py()) >= 0:
            raise CellError(open_ended, "no whole list of numbers")
        return _numbers(pc.split_pattern_regex(pc.utf8_trim(text, "[] \r\n"), r"\s*,\s*|\s+"))
    if len(text) and text[0].as_py().lower() in TRUTHS:
        distinct = pc.utf8_lower(text).dictionary_encode()
        if set(words := distinct.dictionary.to_pylist()) <= TRUTHS:
            return parse_cells(words, answers=True)[0][distinct.indices.to_numpy()]
    try:  # Arrow parses plain numbers much faster than `parse_cells` does
        return text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid as error:
        row = pc.index(pc.match_substring_regex(text, f"^{NUMBER}$"), False).as_py()
        cell = text[row].as_py()
        if cell == "...":
            mend = "NumPy shortened the array when it was saved as text. Save it as Parquet."
            raise CellError(row, "'...' in place of numbers", mend) from error
        found = f"the text {shown(cell)} in place of a number" if cell else "an empty cell"
        raise CellError(row, found) from error


def _stacked(lists: pa.Array, convert: Any) -> np.ndarray:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    usual = int(np.bincount(lengths, minlength=1).argmax())
    if (odd := np.flatnonzero(lengths != usual)).size:
        raise CellError(odd[0], f"{lengths[odd[0]]} values, where most rows have {usual},")
    try:
        values = convert(lists.flatten())
    except CellError as error:
        error.row //= max(usual, 1)
        raise
    return values.reshape(len(lists), usual, *values.shape[1:])


def label_values(values: np.ndarray, name: str, kind: Kind | None) -> tuple[np.ndarray, np.ndarray]:
    """A label column with its numbers read from text, and the rows whose label is missing."""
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
    answers = kind == "continuous" and all(folded(own) in ANSWERS or is_gap(own) for own in words)
    numbers, text = parse_cells(words, answers)
    number = ~np.isnan(numbers)
    gap = ~number & ~text
    if number.any() and not text.any():
        codes = set(np.array(words)[number].tolist())
        if kind == "continuous" or not all(code.lstrip("+-").isdigit() for code in codes):
            return np.where(gap, 0, numbers)[rows], gap[rows]
        # Codes stay text if as numbers they would be rounded, or merged as 007 and 7 are.
        if max(map(len, codes)) < 19 and len(set(map(int, codes))) == len(codes):
            return np.where(gap, "0", words).astype(np.int64)[rows], gap[rows]
    if text.any() and (kind == "continuous" or (kind is None and number.any())):
        stray = text if kind or text[rows].sum() <= number[rows].sum() else number
        row = stray[rows].argmax()
        found_there = f"{shown(values[row])} among {'numbers' if stray is text else 'text'}"
        raise CellError(row, found_there, f"Correct it, or if it is a class, write {name}:classes.")
    missing = np.isin(list(map(folded, words)), MISSING_TEXT) if kind == "classes" else gap
    return np.array(words, str)[rows], missing[rows]


def check_gaps(raw: np.ndarray, missing: np.ndarray, name: str, skip: Any) -> None:
    """`skip` is whether a label may be missing, in all rows or in each. `None` offers no choice."""
    if skip is not None and not missing.all():
        missing = missing & ~np.asarray(skip)
    if not missing.any():
        return
    row = missing.argmax()
    cell = str(raw[row]).strip() if raw.ndim == 1 else ""
    if missing.all():
        mend = "No row has one: name another column."
    elif skip is None:
        mend = "Fill it in, or drop that row."
    else:
        mend = f"Fill it in, or leave out such rows ({missing.sum()} here) with --missing skip."
    if raw.dtype.kind == "U" and folded(cell) not in MISSING_TEXT:
        mend += f" If it is a class, write {name}:classes."
    raise CellError(row, f"a missing label ({cell})" if cell else "a missing label", mend)


def as_labels(raw: np.ndarray, name: str, kind: Kind | None, skip: Any) -> Labels:
    """A column's labels, with each refusal worded for a file."""
    values, missing = label_values(raw, name, kind)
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
