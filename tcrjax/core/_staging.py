"""Build files and folders aside, so that they get their names together, and only when whole."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staging(folder: Path, name: str, private: bool = False) -> Iterator[Path]:
    """An empty folder that only its owner can enter. What is written there moves into `folder`.

    After any failure or interrupt, `folder` holds what it held. `name` is for messages. If
    `private`, only the owner can read what was written.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tcrjax.", suffix=".part", dir=folder) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new
            # safetensors keeps its files to their owner, and a server may run as another user.
            mode = 0o700 if private else new.stat().st_mode & 0o777
            for path in new.rglob("*"):
                path.chmod(mode if path.is_dir() else mode & 0o666)
            _swap(new, folder, old)
    except Exception as error:
        if (number := _error_number(error)) is None:
            raise
        raise OSError(number, f"{os.strerror(number)}. Nothing was replaced", name) from error


def _swap(new: Path, folder: Path, old: Path) -> None:
    for path in filter(Path.is_file, new.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())  # some file systems say only now that they are full
    names = sorted(path.name for path in new.iterdir())
    try:
        for name in names:
            if os.path.lexists(folder / name):
                (folder / name).replace(old / name)
        for name in names:
            (new / name).replace(folder / name)
    except BaseException:
        for name in names:
            if not (new / name).exists():
                (folder / name).replace(new / name)
            if os.path.lexists(old / name):
                (old / name).replace(folder / name)
        raise


def _error_number(error: Exception) -> int | None:
    """safetensors and tokenizers raise errors of their own, with the number in Rust's words."""
    if isinstance(error, OSError):
        return error.errno
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else None
