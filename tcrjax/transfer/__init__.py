"""Transfer a teacher's concepts to a student. Flax loads only with `.nnx` or `.linen`."""

import lazy_loader

from ._bank import Bank, init_bank
from ._crops import crops, top_crops
from ._dictionary import Dictionary, discover
from ._loss import loss
from ._methods import METHODS, Lesson, kd_loss
from ._networks import ARCHITECTURES, Activations, Network, network, predict
from ._recoverability import recoverability
from ._topkd import RipsNet, fit_rips_net, rips_net
from ._torch import OtherNetworkError, load_torch
from ._training import Learner, Rates, augmented_batches, start_learner, teach, train_step

__getattr__ = lazy_loader.attach(__name__, submodules=["linen", "nnx"])[0]

__all__ = [
    "Activations",
    "Bank",
    "Dictionary",
    "Network",
    "crops",
    "discover",
    "init_bank",
    "kd_loss",
    "load_torch",
    "loss",
    "network",
    "predict",
    "recoverability",
    "top_crops",
]
