"""Decide whether a command may write its `--out`, so that no input and no result is lost."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from tcrjax.core import write_files
from tcrjax.data import ERASER_FILE, SCRUBBER_FILE, recipe_file
from tcrjax.exporting import card_path

from ._output import REPORT_FILE, SPLIT_FILE, prepare_folder

# What each command may write in its folder, beside the report. Any other writes `--out` itself.
# The first name tells whose folder it is, so one that several write comes after their own.
OUTPUTS = {
    "audit": ("audit.json",),
    "compare": ("results.csv", "results.json"),
    "describe": ("description.json",),
    "distill": ("concepts.png", "results.json"),
    "erase": (ERASER_FILE, SPLIT_FILE, "metrics.json"),
    "demo": (ERASER_FILE, SPLIT_FILE, "metrics.json", "digits.npz"),
    "scrub": (SCRUBBER_FILE, "metrics.json", "model"),
    "trace": ("trace.json",),
    "sweep": ("sweep.json",),
    "check": ("metrics.json",),
}
LOCK_FILE, DEMO_FILE = ".tcrjax.lock", ".tcrjax-demo"


@contextlib.contextmanager
def claim(
    out: Path, command: str, inputs: Sequence[Path] = (), overwrite: bool = False
) -> Iterator[None]:
    """Lock `out`, and refuse if the command would replace an input, or anything unasked.

    The demo needs no `overwrite` to replace its own files, which it knows by their digest.
    """
    in_folder = command in OUTPUTS
    beside = {"embed": [recipe_file(out)], "export": [card_path(out)]} if out.name else {}
    targets = [*outputs(out, command), *beside.get(command, [])]
    with _locked(out, out / LOCK_FILE if in_folder else out.parent / f".{out.name}.lock"):
        existing = [path for path in targets if path.exists() or path.is_symlink()]
        _refuse_inputs(targets, inputs)
        if in_folder:
            _refuse_other_output(out, command)
        record = out / DEMO_FILE
        own = command == "demo" and record.is_file() and record.read_bytes() == _digest(targets)
        if existing and not (overwrite or own):
            raise ValueError(
                f"{existing[0]} already exists. Give another --out, or add --overwrite to "
                "replace it."
            )
        yield
        if command == "demo":
            write_files({record: _digest(targets)})


def outputs(out: Path, command: str) -> list[Path]:
    """Every path that a command may replace."""
    if command not in OUTPUTS:
        return [out]
    return [out / name for name in (*OUTPUTS[command], REPORT_FILE)]


@contextlib.contextmanager
def _locked(out: Path, path: Path) -> Iterator[None]:
    """A killed run holds no lock, and a refused one leaves no folder."""
    made = [one for one in path.parents if not one.exists()]
    prepare_folder(path.parent)
    try:
        lock = filelock.FileLock(path)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another command is writing to {out}. Wait for it, or give another --out."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for one in made:
                one.rmdir()  # only if it is still empty


def _refuse_inputs(targets: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Files are told apart by their inodes, which no spelling of a path and no link disguises."""
    replaced = _contents(targets)
    for given in inputs:
        # Of an eraser's folder, which may hold anything else too, only its own files are read.
        read = outputs(given, "erase") if (given / ERASER_FILE).exists() else [given]
        if replaced and (both := [p for inode, p in _contents(read).items() if inode in replaced]):
            raise ValueError(f"--out would replace the input {both[0]}. Give another --out.")
        for path in (path for path in targets if path.suffix.lower() == ".parquet"):
            if path.resolve().is_relative_to(read[0].resolve()) and any(given.rglob("*.parquet")):
                raise ValueError(f"{path} would join the input {given}. Write it elsewhere.")


def _contents(paths: Iterable[Path]) -> dict[tuple[int, int], Path]:
    """These paths and all that is in them, by device and inode. Links are followed."""
    found, waiting = {}, list(paths)
    while waiting:
        path = waiting.pop()
        with contextlib.suppress(OSError):  # what is absent or closed to us is not read either
            status = path.stat()
            if (inode := (status.st_dev, status.st_ino)) not in found:
                found[inode] = path
                waiting += sorted(path.iterdir()) if path.is_dir() else []
    return found


def _refuse_other_output(folder: Path, command: str) -> None:
    """Two commands cannot share a folder, since one's report would pass for the other's."""
    owner = next((one for one, names in OUTPUTS.items() if (folder / names[0]).exists()), None)
    if owner and OUTPUTS[owner][0] != OUTPUTS[command][0]:
        raise ValueError(
            f"{folder} holds the output of `tcrjax {owner}`, whose report would be replaced. "
            "Give --out another folder."
        )


def _digest(paths: Iterable[Path]) -> bytes:
    files = filter(Path.is_file, paths)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest().encode()
