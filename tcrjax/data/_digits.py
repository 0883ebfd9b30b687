"""The built-in data set: digits with a planted background."""

import numpy as np

from tcrjax.core import check_count
from tcrjax.datasets import SPLITS

SHARES = (0.6, 0.15, 0.25)


def striped_digits(seed: int = 0, copies: int = 1, shifted: float = 0.0) -> dict[str, np.ndarray]:
    """scikit-learn's 8×8 digits, with planted stripes that are a shortcut to odd or even.

    The stripes are vertical or horizontal, with an amplitude from 1 to 4 and unit noise. Their
    direction agrees with the parity in 90% of train rows and in half of the others. Each digit
    gives `copies` rows of one split, with stripes of their own. A `shifted` share of them start
    one line later, which no linear eraser can hide.

    Returns:
        The columns `features` (64 pixels), `stripes`, `parity` and `split`, and with several
        copies `image`, which is each row's source.

    >>> tcr.data.striped_digits()["features"].shape
    (1797, 64)
    """
    from sklearn.datasets import load_digits  # slow to import, and needed only here

    pixels, digits = load_digits(return_X_y=True)
    random, count = np.random.default_rng(seed), len(digits)
    place = np.searchsorted(np.cumsum(SHARES), (random.permutation(count) + 0.5) / count)
    image = np.tile(np.arange(count), check_count(copies, "copies"))
    pixels, digits, place, count = pixels[image], digits[image], place[image], len(image)
    odd = digits % 2 == 1
    vertical = odd == (random.random(count) < np.where(place == 0, 0.9, 0.5))
    bars = np.tile([1.0, 0.0], (8, 4))
    stripes = np.where(vertical[:, None], bars.ravel(), bars.T.ravel())
    amplitude, noise = random.uniform(1, 4, (count, 1)), random.normal(size=pixels.shape)
    background = amplitude * np.abs(stripes - (random.random((count, 1)) < shifted)) + noise
    return {
        "features": (pixels + background).astype(np.float32),
        "stripes": np.where(vertical, "vertical", "horizontal"),
        "parity": np.where(odd, "odd", "even"),
        "split": np.array(SPLITS)[place],
    } | ({"image": image} if copies > 1 else {})
