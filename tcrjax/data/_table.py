"""A user's file as named columns, and the features and labels in it."""

import dataclasses
import fnmatch
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.numerics import Labels, MissingLabelError, as_features, check_finite, encode


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by name. `origin` names the file in messages."""

    origin: str
    columns: Mapping[str, np.ndarray]

    def find(self, name: str) -> str | None:
        """The column of that name, or else the only one that differs in case or padding."""
        if name in self.columns:
            return name
        close = [own for own in self.columns if own.strip().casefold() == name.strip().casefold()]
        if len(close) > 1:
            raise ValueError(f"{self.origin}: {name!r} could be any of {close}. Name one exactly.")
        return close[0] if close else None

    def require(self, name: str, option: str) -> str:
        found = self.find(name)
        if found is None:
            raise ValueError(
                f"{self.origin} has no column {name!r}. Give {option} one of: "
                f"{', '.join(self.columns) or '(it is empty)'}."
            )
        return found

    def feature_names(self, pattern: str, labels: Collection[str] = ()) -> list[str]:
        """The column named by `pattern`, or all that match it, with f_2 before f_10."""
        names = [] if self.find(pattern) else fnmatch.filter(self.columns, pattern)
        names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        names = names or [self.require(pattern, "--features")]
        if clash := set(names) & set(labels):
            raise ValueError(
                f"{self.origin}: column {min(clash)!r} is both a label and a feature. "
                "Narrow --features."
            )
        return names

    def features(self, names: list[str]) -> np.ndarray:
        """The named columns side by side, in float32 or wider."""
        blocks: list[np.ndarray] = []
        for name in names:
            block = self.column(name, len(blocks[0]) if blocks else None)
            if block.ndim > 2:
                raise ValueError(
                    f"{self.origin}: column {name!r} has shape {block.shape}, but features are one "
                    "vector per row. Pool or flatten the other axes."
                )
            block = self.located(as_features, block[:, None] if block.ndim == 1 else block, name)
            self.located(check_finite, block, name)
            blocks.append(block.astype(np.promote_types(block.dtype, np.float32), copy=False))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def column(self, name: str, count: int | None = None) -> np.ndarray:
        """A column, which must have `count` rows."""
        values = self.columns[name]
        if values.ndim == 0 or count not in (None, len(values)):
            raise ValueError(
                f"{self.origin}: column {name!r} has shape {values.shape}"
                + (f", but the features have {count} rows" if count else "")
                + ". Give it one entry per row."
            )
        return values[:, 0] if values.shape[1:] == (1,) else values

    def labels(self, name: str, count: int) -> Labels:
        """A label column. Floats that take a few whole values, such as 0.0 and 1.0, are classes."""
        values = self.column(name, count)
        if values.dtype.kind == "S":
            values = np.strings.decode(values, "utf-8")
        if values.dtype.kind == "U":
            values = _one_spelling(values)
        elif values.ndim == 1 and values.dtype.kind == "f" and _few_whole_numbers(values):
            values = values.astype(int)
        if values.ndim > 1 and (values.ndim > 2 or values.dtype.kind != "f"):
            raise ValueError(
                f"{self.origin}: column {name!r} has shape {values.shape}. Give one class per row, "
                "or floats for a concept with several components."
            )
        return self.located(encode, values, name)

    def located(self, check: Any, values: np.ndarray, name: str) -> Any:
        """`check(values, name)`, with the file named in any complaint."""
        try:
            return check(values, name)
        except MissingLabelError as error:
            cause = error.args[0]
            raise ValueError(f"{self.origin}: column {cause} Mend or drop that row.") from error
        except ValueError as error:
            raise ValueError(f"{self.origin}: column {error}") from error


MOST_FLOAT_CLASSES = 50


def _few_whole_numbers(values: np.ndarray) -> bool:
    found = np.unique(values)
    whole = np.isfinite(found).all() and (found == np.round(found)).all()
    return bool(whole and len(found) <= min(MOST_FLOAT_CLASSES, max(2, len(values) / 2)))


def _one_spelling(values: np.ndarray) -> np.ndarray:
    """Labels that differ only in case or padding, all spelled as the first of them is."""
    stripped = np.strings.strip(values)
    _, first, inverse = np.unique(
        np.strings.lower(stripped), return_index=True, return_inverse=True
    )
    return stripped.ravel()[first][inverse]


class _Archive(Mapping[str, np.ndarray]):
    """An `.npz` whose arrays are read when asked for, so that unused ones cannot get in the way."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            self.names = [
                name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")
            ]

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            with np.load(self.path, allow_pickle=False) as archive:
                return archive[name]
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{self.path}: column {name!r} cannot be read ({error}). Pickled objects are never "
                "loaded: save text with `.astype(str)`. If the file is damaged, save it again."
            ) from error

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Any:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def read_table(path: Path) -> Table:
    """The columns of an `.npz` file."""
    try:
        return Table(str(path), _Archive(path))
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"{path} is not a whole .npz file. Save the arrays with "
            "`numpy.savez(path, features=..., concept=...)`."
        ) from error


def as_npz(columns: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **columns)
    return buffer.getvalue()
