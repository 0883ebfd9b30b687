"""An eraser as a row of dense layers, which sentence-transformers loads without any code."""

import numpy as np
from scipy.linalg import block_diag

from tcrjax.editing import MLP, Affine, Chain, Projection, Scale, Transform
from tcrjax.erasers import Eraser

Dense = tuple[np.ndarray, np.ndarray, bool]  # a matrix, a bias, and whether ReLU follows
# The share of a projection that its second pass removes. It is smaller than in `apply`, since these
# layers round less, and so hide less of what that pass leaves.
LAST_PASS = 2.0**-12


def dense_layers(stage: Transform) -> list[Dense] | None:
    """The layers of a stage, or `None` if it is neither linear nor a ReLU network.

    They take the steps of its `apply`. The rounding of one merged layer would follow the concept.
    """
    match stage:
        case Eraser() | Chain():
            parts = [own for own in map(dense_layers, stage.stages) if own]
            whole = len(parts) == len(stage.stages)
            return [layer for own in parts for layer in own] if whole else None
        case Affine():
            return [(np.asarray(stage.matrix), np.asarray(stage.bias), False)]
        case Scale():
            origin, factor = np.asarray(stage.origin), np.asarray(stage.factor)
            return [(np.eye(len(origin)), -origin, False), (np.diag(factor), 0 * factor, False)]
        case Projection():
            return _projection_layers(stage)
        case MLP():
            return _network_layers(stage)
    return None


def _projection_layers(stage: Projection) -> list[Dense]:
    """Each of two passes reads the centred row in one layer, and takes that off it in the next."""
    mean, read, write, survives = map(
        np.asarray, (stage.mean, stage.read, stage.write, stage.survives)
    )
    last = write if stage.rest is None else write + np.asarray(stage.rest) / LAST_PASS
    identity = np.eye(len(mean))
    first, second = (np.hstack([identity, share * read]) for share in (1 - LAST_PASS, 1))
    return [
        (first, -mean @ first, False),
        (np.vstack([identity, -write]), np.zeros(len(mean)), False),
        (second, np.zeros(second.shape[1]), False),
        (np.vstack([identity, -last]) * survives[None], mean, False),
    ]


def _network_layers(stage: MLP) -> list[Dense]:
    layers = [(np.asarray(own.matrix), np.asarray(own.bias), True) for own in stage.layers]
    layers[-1] = (*layers[-1][:2], False)
    if not stage.residual:
        return layers
    # The input passes the ReLUs beside the hidden units, as its positive and negative parts.
    identity = np.eye(stage.widths[-1])
    both, (first, *middle, last) = np.hstack([identity, -identity]), layers
    zeros = np.zeros(both.shape[1])
    return [
        (np.hstack([first[0], both]), np.r_[first[1], zeros], True),
        *((block_diag(m, np.eye(len(zeros))), np.r_[b, zeros], True) for m, b, _ in middle),
        (np.vstack([last[0], both.T]), last[1], False),
    ]
