"""What workflows write: a summary as JSON, its report, and finished pieces to resume from."""

import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax.core import plain, write_files
from tcrjax.data import listed
from tcrjax.datasets import Dataset, as_limit
from tcrjax.erasers import next_method
from tcrjax.evaluation import verdict_fields
from tcrjax.judging import Scorecard
from tcrjax.wording import headlines

REPORT_FILE, SPLIT_FILE = "report.html", "split.csv"


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags that say how to fit. `settings` are fixed by the user, and so not searched."""

    seed: int = 0
    limit: float = 0.1
    pca: int | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        as_limit(self.limit, "--max-leakage")

    def arguments(self) -> dict[str, Any]:
        """The same for `tcr.fit` and `tcr.compare`."""
        key = jax.random.key(self.seed)
        return {"key": key, "max_leakage": self.limit, "pca": self.pca, "options": self.settings}


def about(data: Dataset, options: Options) -> dict[str, Any]:
    """What every summary says of its rows."""
    return {
        "file": data.names.origin,
        "seed": options.seed,
        "concepts": list(data.concepts),
        "task": data.names.task,
        "within": data.within_name,
        "rows": data.counts(),
        "leakage_limit": options.limit,
        "notes": data.notes,
    }


def verdicts(card: Scorecard, data: Dataset, method: str) -> dict[str, Any]:
    """A summary's verdicts and their lines."""
    found, within = verdict_fields(card), data.within_name and repr(data.within_name)
    advice = functools.partial(next_method, method)
    return found | {"headlines": headlines(found["scorecard"], within, advice)}


def write_outputs(
    out: Path, name: str, summary: Any, page: str, others: Mapping[str, bytes | None] | None = None
) -> Any:
    """Write a summary as JSON under `name`, its report and any other files, and return it.

    A file whose content is `None` is deleted, since an earlier run's would pass for this one's.
    """
    files = {name: as_json(summary).encode(), REPORT_FILE: page.encode(), **(others or {})}
    write_files({out / own: content for own, content in files.items() if content is not None})
    for own in (own for own, content in files.items() if content is None):
        (out / own).unlink(missing_ok=True)
    return summary


def where_the_rest_is(out: Path, cautions: Sequence[str]) -> str:
    """An aside for a first screen, which has no room for the cautions themselves."""
    count = f"{len(cautions)} caution{'s' if cautions[1:] else ''} about the rows, and "
    return f"({out / 'report.html'} has {count if cautions else ''}the rest)"


def as_json(value: Any) -> str:
    return json.dumps(plain(value), indent=2, allow_nan=False) + "\n"


def write_finished(path: Path, piece: Mapping[str, Any]) -> None:
    """Keep a piece of work for `read_finished`."""
    write_files({path: as_json({**piece, "checksum": _checksum(piece)}).encode()})


def read_finished(path: Path) -> Any:
    """A piece of work that an earlier run kept, or `None` if it is absent or damaged."""
    try:
        piece = json.loads(path.read_bytes())
        return piece if piece.pop("checksum", None) == _checksum(piece) else None
    except (FileNotFoundError, ValueError):
        return None


def _checksum(piece: Mapping[str, Any]) -> str:
    return hashlib.sha256(as_json(piece).encode()).hexdigest()


def carried_notes(names: Sequence[str]) -> list[str]:
    return [f"Kept beside them: {listed(names)}."] if names else []


def prepare_folder(folder: Path) -> None:
    """Fail now, and not after the work, if results cannot be written here."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give --out a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def fingerprint(arrays: Any, setup: str) -> str:
    """A digest that changes with any leaf or name in a pytree, or with the text."""
    leaves, structure = jax.tree.flatten(arrays)
    return digest(np.array(f"{structure}{setup}"), *map(np.asarray, leaves))


def digest(*arrays: np.ndarray) -> str:
    result = hashlib.sha256()
    for array in arrays:
        result.update(f"{array.dtype}{array.shape}".encode())
        result.update(np.ascontiguousarray(array).view(np.uint8).data)
    return result.hexdigest()
