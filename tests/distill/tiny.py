"""An experiment that is as small as all six methods allow."""

import numpy as np

from tcrjax.distill import Images
from tcrjax.distill._networks import Architecture, ResidualBlock

# Two stages and no shortcut layers: as little to compile as all six methods can run on.
TINY = Architecture(ResidualBlock, (1, 1), (8, 8, 8), (2, 1, 1))
SETTINGS = {
    "teacher": "tiny",
    "student": "tiny",
    "teacher_epochs": 8,
    "epochs": 4,
    "batch": 16,
    "shift": 1,
    "concepts": 3,
    "grid": 2,
    "bank": 40,
    "tcr_beta": 4,
    "topkd_beta": 1e5,  # a RipsNet of one epoch hardly tells two batches apart
    "rips_clouds": 1,
    "rips_epochs": 1,
}


def coloured_images():
    """Three classes, each of which brightens one colour."""
    random, labels = np.random.default_rng(0), np.arange(200, dtype=np.int32) % 3
    tints = 80 * np.eye(3)[labels] + random.uniform(0, 70, (200, 3))
    images = np.uint8(tints[:, None, None] + random.uniform(0, 100, (200, 6, 6, 3)))
    return Images("images.npz", images[:100], labels[:100], images[100:], labels[100:])


DATA = coloured_images()
