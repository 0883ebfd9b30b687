"""Image files: a folder of them as a table of paths and labels, and the pixels of one."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.datasets import SPELLINGS

from ._table import Table

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".pgm", ".ppm"),
)
UNREAD = ".dcm", ".heic", ".heif", ".jxl", ".svg"
DARK = 16  # of 255. Sensors of 12 bits or fewer stay below it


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
    # Folders 0, 1 and 2 are classes, though a split may be spelled so.
    if all(parents) and all(own[0].isalpha() and own[0].lower() in SPELLINGS for own in parents):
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


def open_picture(path: Any) -> Any:
    """An image as a viewer shows it: upright, in 8-bit colour, on white."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{path} is not a readable image ({error}). Replace or remove it."
        ) from error
    if image.mode[0] in "IF":  # which `convert` would clip at 255
        image = Image.fromarray(_in_8_bits(np.asarray(image), path))
    if image.has_transparency_data:  # or a drawing in the alpha channel would be all one colour
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(values: np.ndarray, path: Path) -> np.ndarray:
    white = 1 if values.dtype.kind == "f" else 65_535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"{path} has values from {values.min():g} to {values.max():g}, outside the 0 to "
            f"{white} of black to white. Rescale it, and save it in 8 or 16 bits."
        )
    if 0 < values.max() <= white * DARK / 255:
        warnings.warn(  # the same words each time, so that it is said once
            f"Some images use less than a sixteenth of their range of 0 to {white}, and are read "
            "as nearly black. If they are not meant to be, rescale them.",
            stacklevel=1,
        )
    return np.rint(values * (255 / white)).astype(np.uint8)
