"""Apply a saved eraser to a file."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.data import load, read_notes, read_table, write_files
from tcrjax.editing import Transform

from ._dataset import features_note


def apply(saved: Path, file: Path, out: Path, features: str | None = None) -> dict[str, Any]:
    """Write the edited features as `.npy`. By default they come from the columns of the fit."""
    saved = saved / "eraser.safetensors" if saved.is_dir() else saved
    if out.suffix != ".npy":
        raise ValueError(f"--out must end in .npy, the format that is written, but is {out}.")
    eraser, table = load(saved), read_table(file)
    if not isinstance(eraser, Transform):
        raise ValueError(f"{saved} holds no eraser. Use a file written by `tcrjax erase`.")
    if features is None:
        fitted_on = read_notes(saved).get("feature_columns", ["features"])
        names = [table.require(name, "--features") for name in fitted_on]
    else:
        names = table.feature_names(features)
    rows = table.features(names)
    edited = np.asarray(eraser(rows))
    buffer = io.BytesIO()
    np.save(buffer, edited)
    write_files({out: buffer.getvalue()})
    return {"out": str(out), "shape": list(edited.shape), "notes": [features_note(rows, names)]}
