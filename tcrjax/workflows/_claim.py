"""Keep a command's `--out` to itself, so that no other's results are lost."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from tcrjax.data import ERASER_FILE, SCRUBBER_FILE

from ._output import prepare_folder

# The file by which each command's folder is known. The first that is there decides, so a file
# that several commands write comes after their own.
SIGNATURES = {
    "audit": "audit.json",
    "compare": "results.csv",
    "describe": "description.json",
    "distill": "concepts.png",
    "erase": ERASER_FILE,
    "demo": ERASER_FILE,
    "scrub": SCRUBBER_FILE,
    "trace": "trace.json",
    "sweep": "sweep.json",
    "check": "metrics.json",
}


@contextlib.contextmanager
def claim(out: Path, command: str, has_report: bool) -> Iterator[None]:
    """Lock a folder that is to hold a report, or else any path. A killed run holds no lock."""
    folder = out if has_report else out.absolute().parent
    path = folder / (".tcrjax.lock" if has_report else f".{out.absolute().name}.lock")
    made = [one for one in (folder, *folder.parents) if not one.exists()]
    prepare_folder(folder)
    try:
        lock = filelock.FileLock(path)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another command is writing to {out}. Wait for it, or give another --out."
        ) from None
    try:
        if has_report:
            _refuse_other_output(folder, command)
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for one in made:
                one.rmdir()  # only if it is still empty


def _refuse_other_output(folder: Path, command: str) -> None:
    """Every command writes a `report.html`, so two cannot share a folder."""
    owner = next((one for one, file in SIGNATURES.items() if (folder / file).exists()), None)
    if owner and SIGNATURES[owner] != SIGNATURES.get(command):
        raise ValueError(
            f"{folder} holds the output of `tcrjax {owner}`, whose report would be replaced. "
            "Give --out another folder."
        )
