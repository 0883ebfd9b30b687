"""From `--features` and `--drop` to the columns that are features, and their encoding."""

import re
from collections.abc import Collection, Sequence
from shlex import quote
from typing import NamedTuple

import numpy as np

from tcrjax.core import CellError, Column, Encoding, folded, holds_text, learn_encoding, warn

from ._cells import Cells, as_matrix
from ._names import listed, matching, unnumbered
from ._table import Table

USUAL = "features"
IDENTIFIER = re.compile(r"(.*[\W_])?(id|idx|index|uid|row)")
SAMPLED_ROWS, FEWEST_FOR_IDENTIFIER = 1000, 20


class Features(NamedTuple):
    """A file's columns, in the order of the encoding's inputs. One array has no encoding."""

    names: list[str]
    encoding: Encoding | None


def choose_features(
    table: Table, wanted: str, labels: Collection[str] = (), drop: Sequence[str] = ()
) -> Features:
    """The columns that `wanted` names. By default, an array or else all of an ordinary table."""
    dropped = {
        name
        for text in drop
        for part in _parts(table, text)
        for name in _find(table, part, "--drop")
    }
    if wanted == USUAL and not _matches(table, USUAL):
        _require_ordinary(table, [n for n in matching(table.columns, "*") if n not in labels], drop)
        wanted = "*"
    names, classes, exact = named_columns(table, wanted, labels, dropped)
    if not table.homes[names[0]].rough_count(names[0]):
        raise ValueError(f"{table.origin} has no rows.")
    # Most wide files hold only numbers, which shows at once.
    sample = next(table.batches(names, SAMPLED_ROWS))
    numbers = {name: _as_numbers(cells) for name, cells in sample.items()}
    _refuse_identifiers(table, {name: numbers[name] for name in names if name not in exact})
    others = table.values({name: sample[name] for name in names if numbers[name] is None})
    if classes or any(holds_text(own) or _is_blank(own) for own in others.values()):
        cells = table.values(next(table.batches(names, table.count(names[0]))))
        return Features(names, learn_encoding(cells, table.locating, classes))
    sizes = {name: 1 if own is None else own.shape[1] for name, own in numbers.items()}
    if len(names) == 1 and (sizes[names[0]] > 1 or names[0] == USUAL):
        return Features(names, None)
    return Features(names, Encoding(tuple(Column(name, size=sizes[name]) for name in names)))


def named_columns(
    table: Table, wanted: str, labels: Collection[str] = (), dropped: Collection[str] = ()
) -> tuple[list[str], set[str], set[str]]:
    """The columns of a list of names and patterns, those declared classes, and those spelled out.

    A pattern passes over the labels.
    """
    names: list[str] = []
    classes: set[str] = set()
    exact: set[str] = set()
    for text in _parts(table, wanted):
        part = text if table.find(text) else re.sub(r"(?i):\s*classes$", "", text)
        found = [name for name in _find(table, part, "--features") if name not in dropped]
        if found and table.find(part):
            if found[0] in labels:
                raise ValueError(
                    f"{table.origin}: column {found[0]!r} is both a label and a feature. Leave it "
                    "out of --features."
                )
            exact.add(found[0])
        found = [name for name in found if name not in labels]
        # `f*` is meant for f1 and f2, but also takes `fold`.
        if re.search(r"[^\W_]\*$", part) and 0 < len(lone := unnumbered(found)) < len(found):
            warn(f"{part!r} also takes {listed(lone)} as features. --drop leaves columns out.")
        names += found
        classes.update(found if part != text else ())
    if not names:
        raise ValueError(
            f"{table.origin} has no features left: all that {wanted!r} matches is a label or is "
            "dropped. Name other columns with --features."
        )
    return list(dict.fromkeys(names)), classes, exact


def _parts(table: Table, text: str) -> list[str]:
    """A column's own name may hold a comma."""
    return [text] if table.find(text) else [own.strip() for own in text.split(",") if own.strip()]


def _matches(table: Table, part: str) -> list[str]:
    if exact := table.find(part):
        return [exact]
    # A list column that was written to CSV has become NAME_0, NAME_1 and so on.
    return matching(table.columns, part) or matching(table.columns, f"{part}_[0-9]*")


def _find(table: Table, part: str, option: str) -> list[str]:
    return _matches(table, part) or [table.require(part, option)]


def _require_ordinary(table: Table, others: list[str], drop: Sequence[str]) -> None:
    """Beside an embedding, the other columns are more likely to be labels than features."""
    pattern = table.family(others)
    numbered = pattern and 2 * len(matching(others, pattern)) > len(others)
    if not others or (not drop and (numbered or table.vectors(others))):
        table.require(USUAL, "--features", others)


def _as_numbers(cells: Cells) -> np.ndarray | None:
    try:
        return as_matrix(cells)
    except CellError:
        return None


def _is_blank(values: np.ndarray) -> bool:
    """Text may yet follow."""
    return values.dtype == object and not any(values)


def _refuse_identifiers(table: Table, sample: dict[str, np.ndarray | None]) -> None:
    # In a file without a header an identifier is numbered too, and stands at one end.
    names = list(sample)
    for name in dict.fromkeys([*unnumbered(names), *names[:1], *names[-1:]]):
        if IDENTIFIER.fullmatch(folded(name)) or _counts_rows(sample[name]):
            raise ValueError(
                f"{table.origin}: column {name!r} looks like an identifier, not a feature. Leave "
                f"it out with --drop {quote(name)}. To keep it, name it in --features, after a "
                "comma."
            )


def _counts_rows(values: np.ndarray | None) -> bool:
    """Whether it is one column of whole numbers that only rise, or are shuffled row numbers."""
    if values is None or values.shape[1] > 1 or len(values) < FEWEST_FOR_IDENTIFIER:
        return False
    numbers = values[:, 0].astype(float)
    dense = np.ptp(numbers) < 2 * len(numbers)
    rising = np.diff(np.sort(numbers) if dense else numbers) > 0
    return bool(rising.all() and not (numbers % 1).any())
