"""Decide whether a command may write its `--out`, so that no input and no result is lost."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from tcrjax.data import ERASER_FILE, SCRUBBER_FILE, STEERING_FILE, recipe_file
from tcrjax.exporting import card_path

from ._output import REPORT_FILE, SPLIT_FILE, prepare_folder, read_finished, write_finished

# What each command may write in its folder, beside the report. Any other writes `--out` itself.
# The first name tells whose folder it is, so one that several write comes after their own.
OUTPUTS = {
    "audit": ("audit.json",),
    "compare": ("results.csv", "results.json"),
    "describe": ("description.json",),
    "discover": ("discovery.json", "codes.csv", "dictionary.safetensors"),
    "distill": ("concepts.png", "results.json"),
    "erase": (ERASER_FILE, SPLIT_FILE, "metrics.json"),
    "demo": (ERASER_FILE, SPLIT_FILE, "metrics.json", "digits.npz"),
    "scrub": (SCRUBBER_FILE, "metrics.json", "model"),
    "steer": (STEERING_FILE, "metrics.json", "model"),
    "trace": ("trace.json",),
    "sweep": ("sweep.json",),
    "check": ("metrics.json",),
}
LOCK_FILE, WORK_FILE = ".tcrjax.lock", ".tcrjax-work.json"


class Work(NamedTuple):
    """What a command that may be run again was asked for: some `runs`, with the same `options`."""

    options: str
    runs: Sequence[str] = ()


@contextlib.contextmanager
def claim(
    out: Path,
    command: str,
    inputs: Sequence[Path] = (),
    overwrite: bool = False,
    work: Work | None = None,
) -> Iterator[None]:
    """Lock `out`, and refuse if the command would replace an input, or anything unasked.

    Results need no `overwrite` if this `work` includes all that made them, since nothing is lost.
    """
    in_folder = command in OUTPUTS
    beside = {"embed": [recipe_file(out)], "export": [card_path(out)]} if out.name else {}
    targets = [*outputs(out, command), *beside.get(command, [])]
    with _locked(out, out / LOCK_FILE if in_folder else out.parent / f".{out.name}.lock"):
        existing = [path for path in targets if path.exists() or path.is_symlink()]
        _refuse_inputs(targets, inputs)
        if in_folder:
            _refuse_other_output(out, command)
        setup = _digest(inputs, work.options) if work else None
        if existing and not overwrite and not (work and _includes(work, setup, out, targets)):
            other = ", from other rows or options" if work and (out / WORK_FILE).exists() else ""
            raise ValueError(
                f"{existing[0]} already exists{other}. Give another --out, or add --overwrite to "
                "replace it."
            )
        yield
        if work:
            done = {"setup": setup, "runs": work.runs, "results": _digest(targets)}
            write_finished(out / WORK_FILE, done)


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


def _includes(work: Work, setup: str | None, out: Path, targets: Sequence[Path]) -> bool:
    done = read_finished(out / WORK_FILE)
    same = done and (done["setup"], done["results"]) == (setup, _digest(targets))
    return bool(same) and set(done["runs"]) <= set(work.runs)


def _digest(paths: Iterable[Path], text: str = "") -> str:
    parts = [text]
    for path in filter(Path.is_file, _contents(paths).values()):
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
