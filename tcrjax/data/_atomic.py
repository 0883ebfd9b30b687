"""Write files so that a failed or killed run leaves the old ones whole."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its place, and only then rename them all into it."""
    staged = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}.part") for path in contents}
    for path in contents:
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Name a file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        for path, content in contents.items():
            with staged[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in staged.items():
            temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)
