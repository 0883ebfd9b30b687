"""Write files so that a failed or killed run leaves the old ones whole."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """Files to write beside `paths`, which are renamed into place only once all are whole."""
    staged = [path.with_name(f".{path.name}.{uuid.uuid4().hex}.part") for path in paths]
    for path in paths:
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Name a file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(path.open("wb")) for path in staged]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for temporary, path in zip(staged, paths, strict=True):
            temporary.replace(path)
    except OSError as error:
        if error.filename and Path(error.filename) not in staged:
            raise
        cause = f"{error.strerror or error}. Nothing was replaced"
        raise OSError(error.errno, cause, ", ".join(map(str, paths))) from error
    finally:
        for temporary in staged:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """A path at which to make a folder, which then takes the place of all that `folder` held."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        yield new
        try:
            if os.path.lexists(folder):
                folder.replace(old)
            new.replace(folder)
        finally:
            if os.path.lexists(old) and not os.path.lexists(folder):
                old.replace(folder)


def write_files(contents: Mapping[Path, bytes]) -> None:
    with replacing(*contents) as files:
        for file, content in zip(files, contents.values(), strict=True):
            file.write(content)
