"""Compare what was written, once it is loaded again, with what was judged."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tcrjax.editing import Transform
from tcrjax.erasers import holds_secret

ROUNDING = 1e-5  # float32's error as a share of a row's length, however little the rows differ

Vectors = Float[np.ndarray, "n d"]


class ExportCheck(NamedTuple):
    """A comparison that passed: what loaded it, what it ran on, and the largest difference."""

    library: str
    inputs: str
    difference: float

    def __str__(self) -> str:
        return (
            f"Loaded again with {self.library} and run on {self.inputs}, it differs from what was "
            f"judged by at most {self.difference:.2g}."
        )


def tolerance(eraser: Transform) -> float:
    """As a share of the edited rows' spread. Noise magnifies the rounding of its input."""
    return 1e-2 if holds_secret(eraser) else 1e-3


def disagreement(
    found: Vectors, judged: Vectors, share: float, scale: Vectors | None = None
) -> str | None:
    """How rows differ, if by more than a `share` of the typical row of `scale`.

    By default that is the rows' distance from their mean, since a large offset would hide a fault.
    """
    if found.shape != judged.shape:
        return f"it gives {found.shape[-1]} columns, and not {judged.shape[-1]}"
    judged = judged.astype(float)
    scale = judged - judged.mean(axis=0) if scale is None else scale
    typical = np.sqrt((scale**2).sum(axis=1).mean())
    allowed = share * typical + ROUNDING * np.linalg.norm(judged, axis=1)
    if (np.linalg.norm(found - judged, axis=1) <= allowed).all():
        return None
    largest = np.abs(found - judged).max()
    return f"its rows are off by up to {largest:.3g}, in values up to {np.abs(judged).max():.3g}"


def check_export(
    library: str,
    inputs: str,
    found: Vectors,
    judged: Vectors,
    share: float,
    scale: Vectors | None = None,
) -> ExportCheck:
    """Raise if there is a `disagreement`."""
    if fault := disagreement(found, judged, share, scale):
        raise ValueError(
            f"Nothing was written: loaded again with {library} and run on {inputs}, it is not what "
            f"was judged, since {fault}. Apply the edit with tcrjax itself."
        )
    return ExportCheck(library, inputs, float(np.abs(found - judged).max()))
