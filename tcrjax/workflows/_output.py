"""What workflows hand back: progress, JSON and a folder of files."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from tcrjax.core import plain
from tcrjax.data import ERASER_FILE, listed, write_files
from tcrjax.erasers import Progress as Progress
from tcrjax.erasers import quiet as quiet
from tcrjax.evaluation import as_limit

# For each command, a file that no other writes.
SIGNATURES = {
    "audit": "audit.json",
    "compare": "results.csv",
    "describe": "description.json",
    "distill": "concepts.png",
    "erase": ERASER_FILE,
    "sweep": "sweep.json",
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags that say how to fit. `settings` are fixed by the user, and so not searched."""

    seed: int = 0
    limit: float = 0.1
    pca: int | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        as_limit(self.limit, "--limit")

    def arguments(self) -> dict[str, Any]:
        """The same for `tcr.fit` and `tcr.compare`."""
        key = jax.random.key(self.seed)
        return {"key": key, "max_leakage": self.limit, "pca": self.pca, "options": self.settings}


def write_outputs(
    out: Path, name: str, summary: Any, page: str, others: Mapping[str, bytes] | None = None
) -> Any:
    """Write a summary as JSON under `name`, its report and any other files, and return it."""
    files = {name: as_json(summary).encode(), "report.html": page.encode(), **(others or {})}
    write_files({out / own: content for own, content in files.items()})
    return summary


def as_json(value: Any) -> str:
    return json.dumps(plain(value), indent=2, allow_nan=False) + "\n"


def read_finished(path: Path) -> Any:
    """A piece of work that an earlier run saved as JSON, or `None` if it is to be done."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def carried_notes(names: Sequence[str]) -> list[str]:
    return [f"Kept beside them: {listed(names)}."] if names else []


def refuse_other_output(folder: Path, command: str) -> None:
    """Every command writes a `report.html`, so two cannot share a folder."""
    command = command.replace("demo", "erase")
    found = [other for other, name in SIGNATURES.items() if (folder / name).exists()]
    # `check` writes no file that `erase` does not.
    found = found or ["check"] * (folder / "metrics.json").exists()
    if others := [other for other in found if other != command]:
        raise ValueError(
            f"{folder} holds the output of `tcrjax {others[0]}`, whose report would be replaced. "
            "Give --out another folder."
        )


def prepare_folder(folder: Path) -> None:
    """Fail now, and not after the work, if results cannot be written here."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give --out a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
