"""Targets, their loss, transforms, and the loop that trains a transform to meet a target."""

from ._edit import Fit, edit
from ._scaling import input_scale
from ._targets import Target, disentangle, entangle, erase, loss, match, preserve, set_score
from ._transforms import (
    MLP,
    Affine,
    Chain,
    Projection,
    Rowwise,
    Scale,
    Transform,
    linear,
    mlp,
)
