"""A folder of images as a table of their paths, with what their subfolders say of them."""

from pathlib import Path

import numpy as np

from tcrjax.evaluation import split_codes

from ._table import Table

SUFFIXES = ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"


def image_table(folder: Path) -> Table:
    """`file`, in order of path, and from a layout such as train/cat/1.jpg, `split` and `label`."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    paths = sorted(
        path
        for path in found
        if path.suffix.lower() in SUFFIXES and not any(part[0] == "." for part in path.parts)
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


def _are_splits(names: set[str]) -> bool:
    try:
        split_codes(list(names))
    except ValueError:
        return False
    return all(name.isalpha() for name in names)  # folders 0, 1 and 2 are classes
