"""A folder of images as a table of their paths, with what their subfolders say of them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tcrjax.datasets import split_codes

from ._table import Table

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".pgm", ".ppm"),
)
UNREAD = ".dcm", ".heic", ".heif", ".jxl", ".svg"


def image_table(folder: Path) -> Table:
    """`file`, in order of path, and from a layout such as train/cat/1.jpg, `split` and `label`."""
    files = sorted(path.relative_to(folder) for path in _files(folder, ()))
    paths = [path for path in files if path.suffix.lower() in SUFFIXES]
    if unread := [path for path in files if path.suffix.lower() in UNREAD]:
        raise ValueError(
            f"{folder} holds {len(unread)} images that cannot be read, such as {unread[0]}. Save "
            "them as PNG or JPEG in their place, or move them out of the folder."
        )
    if not paths:
        raise ValueError(
            f"{folder} holds no images ({', '.join(SUFFIXES)}). For a data set of text, name its "
            "column with --text."
        )
    columns = {"file": [path.as_posix() for path in paths]}
    parents = [path.parts[:-1] for path in paths]
    if all(parents) and _are_splits({own[0] for own in parents}):
        columns["split"], parents = [own[0] for own in parents], [own[1:] for own in parents]
    if any(parents):
        columns["label"] = ["/".join(own) for own in parents]
    return Table(str(folder), {name: np.array(cells) for name, cells in columns.items()})


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """All but hidden ones. Links are followed, unless they lead back to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.exists() and path.suffix.lower() in ("", *SUFFIXES):
            raise ValueError(f"{path} is a link to nothing. Fetch its target, or remove it.")
        yield from _files(path, (*above, real)) if path.is_dir() else [path]


def _are_splits(names: set[str]) -> bool:
    try:
        split_codes(list(names))
    except ValueError:
        return False
    return all(name.isalpha() for name in names)  # folders 0, 1 and 2 are classes
