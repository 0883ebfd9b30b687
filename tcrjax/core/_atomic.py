"""Write files so that a failed or killed run leaves the old ones whole."""

import contextlib
import os
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO


class Private(bytes):
    """The contents of a file that only its owner may read."""


@contextlib.contextmanager
def replacing(*paths: Path, private: Collection[Path] = ()) -> Iterator[list[BinaryIO]]:
    """Files to write beside `paths`, which are renamed into place only once all are whole."""
    staged = [path.with_name(f".{path.name}.{uuid.uuid4().hex}.part") for path in paths]
    for path in paths:
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Name a file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = []
            for temporary, path in zip(staged, paths, strict=True):
                temporary.touch(0o600 if path in private else 0o666, exist_ok=False)
                files.append(stack.enter_context(temporary.open("wb")))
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


def write_files(contents: Mapping[Path, bytes]) -> None:
    private = [path for path, content in contents.items() if isinstance(content, Private)]
    with replacing(*contents, private=private) as files:
        for file, content in zip(files, contents.values(), strict=True):
            file.write(content)
