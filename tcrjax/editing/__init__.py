"""Targets, their loss, transforms, and the loop that trains a transform to meet a target."""

from ._apply import apply_on_host, numpy_view
from ._edit import Fit, check_optimizer, edit
from ._lossy import Cells, Noise, NoisyLinear
from ._scaling import common_units, input_scale
from ._targets import Target, disentangle, entangle, erase, loss, match, preserve, set_score
from ._transforms import (
    MLP,
    Affine,
    Chain,
    Projection,
    Rowwise,
    Scale,
    Shift,
    Transform,
    between_shifts,
    call_shifted,
    is_shifted,
    joined,
    linear,
    mlp,
)
