"""Distil an image classifier by TCR and by baselines: the networks, and the whole experiment."""

from ._experiment import run
from ._images import Images, checked_images, crops, top_crops
from ._methods import kd_loss
from ._networks import Activations, Network, network, predict
from ._torch import OtherNetworkError, load_torch
from ._training import Store

__all__ = [
    "Activations",
    "Network",
    "crops",
    "kd_loss",
    "load_torch",
    "network",
    "predict",
    "run",
    "top_crops",
]
