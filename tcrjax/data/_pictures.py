"""Open an image file as a viewer shows it: upright, in 8-bit colour, on white."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

DARK = 16  # of 255. Sensors of 12 bits or fewer stay below it


def open_picture(path: Path) -> Any:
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
