"""What workflows hand back: progress, JSON and a folder of files."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tcrjax.data import ERASER_FILE, listed
from tcrjax.report import plain

# For each command, a file that no other writes.
SIGNATURES = {
    "audit": "audit.json",
    "compare": "results.csv",
    "describe": "description.json",
    "distill": "concepts.png",
    "erase": ERASER_FILE,
    "sweep": "sweep.json",
}

# Called with what is being done, the steps finished and the steps in all.
Progress = Callable[[str, int, int], None]


def quiet(doing: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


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
