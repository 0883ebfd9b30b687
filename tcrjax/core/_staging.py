"""Write files and folders aside, so that a failed or killed run leaves the earlier ones whole."""

import contextlib
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

SCRATCH_PREFIX = ".tcrjax."


class Private(bytes):
    """The contents of a file that only its owner may read."""


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write several files of one folder: all of them, or after a failure none."""
    (folder,) = {path.parent for path in contents}
    private = [path.name for path, content in contents.items() if isinstance(content, Private)]
    with staging(folder, ", ".join(map(str, contents)), private) as staged:
        for path, content in contents.items():
            (staged / path.name).write_bytes(content)


@contextlib.contextmanager
def staging(folder: Path, name: str, private: bool | Collection[str] = False) -> Iterator[Path]:
    """An empty folder that only its owner can enter. What is written there moves into `folder`.

    After any failure or interrupt, `folder` holds what it held. `name` is for messages. `private`
    names the files that only their owner may read, or is true for all.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(".part", SCRATCH_PREFIX, folder) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new
            for path in new.rglob("*"):
                # safetensors keeps its files to their owner, and a server may run as another user.
                secret = private if isinstance(private, bool) else path.name in private
                mode = 0o700 if secret else new.stat().st_mode & 0o777
                path.chmod(mode if path.is_dir() else mode & 0o666)
                if path.is_file():
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())  # some file systems say only now that they are full
            _swap(new, folder, old)
    except Exception as error:
        if (number := _write_error_number(error)) is None:
            raise
        raise OSError(number, f"{os.strerror(number)}. Nothing was replaced", name) from error


def _swap(new: Path, folder: Path, old: Path) -> None:
    """Move what is in `new` into `folder`. What it replaces waits in `old` until all has moved."""
    names = sorted(path.name for path in new.iterdir())
    try:
        for name in (name for name in names if os.path.lexists(folder / name)):
            if (folder / name).is_dir() and not (new / name).is_dir():
                raise ValueError(f"{folder / name} is a folder. Name a file to write.")
            _back_up(folder / name, old / name)
        for name in names:
            (new / name).replace(folder / name)
    except BaseException:
        for name in names:
            if not (new / name).exists():
                (folder / name).replace(new / name)
            if os.path.lexists(old / name):
                (old / name).replace(folder / name)
        raise


def _back_up(path: Path, backup: Path) -> None:
    """With a second link, a file never leaves its place, whenever the process is killed."""
    if path.is_file() and not path.is_symlink():
        with contextlib.suppress(OSError):  # some file systems have no hard links
            backup.hardlink_to(path)
    if not backup.exists():
        path.replace(backup)


def _write_error_number(error: Exception) -> int | None:
    """The number of the system's error, unless that names another file, such as an input."""
    if isinstance(error, OSError):
        return error.errno if not error.filename or SCRATCH_PREFIX in str(error.filename) else None
    # safetensors and tokenizers raise errors of their own, with the number in Rust's words.
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found and not isinstance(error, ValueError) else None
