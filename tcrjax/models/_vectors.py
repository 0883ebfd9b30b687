"""Train steering vectors through a frozen model, and scale them to a KL divergence."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from tcrjax.core import Progress

from ._batches import Batch
from ._contrast import Contrast
from ._language import LanguageModel, Vectors

LEARNING_RATE = 0.4  # as a share of the size that the difference of means has within the budget
DECAYS = 0.7, 0.95  # Adam's
ANCHOR = 0.15  # the share of the budget that goes to the linear effect of the difference of means
LARGEST = 16  # times the spread of the stream, beyond which a vector drowns it
SLACK, MOST_DRIFT, MOST_ROUNDS = 0.05, 0.02, 40


def trained(
    model: LanguageModel,
    found: Contrast,
    pieces: Sequence[Batch],
    max_kl: float,
    steps: int,
    progress: Progress,
) -> list[Vectors]:
    """Vectors toward the class and away from it. docs/steering.md explains the objective."""
    (start,), _ = scaled(model, [found.means], [max_kl], pieces[:1], found.spread, slack=0.2)
    rate = LEARNING_RATE * _size(start / found.spread)
    sides = [_Side(found, sign, sign * start) for sign in (1, -1)]
    for step in range(steps):
        progress("training the vectors", step, steps)
        piece = pieces[step % len(pieces)]
        base = model.log_probabilities(0, piece)
        unedited, tilt = np.exp(base), model.log_probabilities(start / 4, piece) - base
        tilt -= _expected(unedited, tilt)
        tilt *= (
            2 * ANCHOR * max_kl / max(float(_expected(unedited, tilt**2).mean()), 1e-12)
        ) ** 0.5
        for side in sides:
            gradient, kl = side.gradient(model, piece, base, softmax(base + side.sign * tilt, -1))
            side.descend(gradient, rate * (1 - step / steps), step + 1)
            growth = (max_kl / max(kl, 1e-3 * max_kl)) ** 0.2
            side.vectors *= min(growth, LARGEST / _size(side.vectors / found.spread))
            if found.patterns.size and step % 2:
                side.vectors, _ = keeping(model, found, side.vectors, [piece])
    return [side.vectors for side in sides]


class _Side:
    """The vectors for one sign of the strength, and the state of their training."""

    def __init__(self, found: Contrast, sign: int, vectors: Vectors) -> None:
        self.found, self.sign, self.vectors = found, sign, vectors
        self.moments = [0 * vectors, 0 * vectors]
        self.multipliers = np.zeros(len(found.slopes) - 1)  # Lagrange's, for the kept words

    def gradient(
        self, model: LanguageModel, piece: Batch, base: np.ndarray, anchor: np.ndarray
    ) -> tuple[Vectors, float]:
        """Of the KL from the `anchor` less a multiple of the reward; and the KL from `base`."""
        logits, pull = model.linearised(self.vectors, piece.inputs)
        change = model.normalised(logits, piece)
        unedited, edited = np.exp(base), np.exp(change)
        change -= base
        kl, value = -float(_expected(unedited, change).mean()), self._value(unedited, edited)
        # Both are gradients for the logits. Their multiple makes them cancel along the edit itself,
        # as they do at the best edit of a given KL.
        reward, cost = edited * (value - (edited @ value)[:, None]), edited - anchor
        gains = reward * change
        gain = max(float(gains.sum()), 0.1 * float(np.abs(gains).sum()), 1e-20)
        price = max(float(_expected(cost, change).sum()), 0.5 * kl * len(base), 1e-20)
        cotangent = np.zeros_like(logits)
        cotangent[model.tokens(piece)[1]] = cost / price - reward / gain
        gradient = pull(cotangent).astype(float)
        along = np.einsum("skd,sd->sk", self.found.patterns, gradient)  # which `keeping` undoes
        return gradient - np.einsum("sk,skd->sd", along, self.found.readouts), kl

    def _value(self, unedited: np.ndarray, edited: np.ndarray) -> Float[np.ndarray, "words"]:
        """The reward's slope on each word's probability.

        A word earns arctan(√ratio), so little more once it is as common as in the labelled texts.
        """
        found, value = self.found, np.zeros_like(edited[0])
        before, after = (
            np.sqrt((own.mean(0)[found.words] + 1e-6) / found.shares) for own in (unedited, edited)
        )
        moved = found.slopes @ (np.arctan(after) - np.arctan(before))
        slipped = (moved[1:] / max(np.abs(moved).max(), 1e-12)).astype(float)
        self.multipliers += 0.2 * slipped
        weights = np.array([self.sign, *(-self.multipliers - slipped)]) @ found.slopes
        value[found.words] = weights / (found.shares * after * (1 + after**2))
        return value

    def descend(self, gradient: Vectors, rate: float, step: int) -> None:
        """A step of Adam, in units of each site's spread so that one rate serves all sites."""
        gradient = gradient * self.found.spread
        for power, (moment, decay) in enumerate(zip(self.moments, DECAYS, strict=True), 1):
            moment += (1 - decay) * (gradient**power - moment)
        mean, square = (self.moments[at] / (1 - DECAYS[at] ** step) for at in (0, 1))
        # Without this floor, rounding would decide the step wherever a gradient is near 0.
        floor = 0.01 * square.mean() + 1e-300
        self.vectors -= rate * self.found.spread * mean / np.sqrt(square + floor)


def _expected(weights: np.ndarray, values: np.ndarray) -> Float[np.ndarray, "n 1"]:
    return np.vecdot(weights, values)[:, None]


def _size(vectors: Vectors) -> float:
    return max(float(np.sqrt((vectors**2).mean())), 1e-30)


def scaled(
    model: LanguageModel,
    edits: Sequence[Vectors],
    budgets: Sequence[float],
    pieces: Sequence[Batch],
    spread: Float[np.ndarray, "sites 1"],
    slack: float = SLACK,
) -> tuple[list[Vectors], Float[np.ndarray, "edits"]]:
    """Each edit at a scale whose KL was measured to be just within its budget; and those KLs.

    An edit stays below its budget if it reaches the `LARGEST` size first.
    """
    limits, most = np.array(budgets), np.array([LARGEST / _size(own / spread) for own in edits])
    scales, powers, kls = np.minimum(1, most), np.full(len(edits), 2.0), np.zeros(len(edits))
    waiting, factors = np.ones(len(edits), bool), np.ones(len(edits))
    for _ in range(MOST_ROUNDS):
        current = [own * scale for own, scale in zip(edits, scales, strict=True)]
        before = kls.copy()
        kls[waiting] = model.divergences([current[at] for at in np.flatnonzero(waiting)], pieces)
        waiting = (kls > limits) | ((kls < (1 - slack) * limits) & (scales < most))
        if not waiting.any():
            return current, kls
        # The secant method on logarithms, since the KL is nearly a power of the scale.
        for at in np.flatnonzero((factors != 1) & (before > 0) & (kls > 0)):
            powers[at] = np.clip(np.log(kls[at] / before[at]) / np.log(factors[at]), 0.3, 8)
        wanted = ((1 - slack / 2) * limits / kls.clip(1e-30)) ** (1 / powers)
        moved = np.where(waiting, np.minimum(scales * wanted.clip(0.1, 10), most), scales)
        factors, scales = moved / scales, moved
    raise ValueError(
        f"No scale of the edit gives a KL of {limits[waiting][0]:.3g}. Either the model is random "
        "even in evaluation mode, or rounding exceeds that. Use float32, or raise the budget."
    )


def keeping(
    model: LanguageModel, found: Contrast, vectors: Vectors, pieces: Sequence[Batch]
) -> tuple[Vectors, float]:
    """The vectors less what moves a kept readout, with earlier sites' effects counted.

    Also how far the most moved readout was before that.
    """
    moved, count = np.zeros(found.means.shape), 0
    for piece in pieces:
        change = model.states(vectors, piece) - model.states(0, piece)
        moved, count = moved + change.sum(1), count + change.shape[1]
    drift = np.einsum("skd,sd->sk", found.readouts, moved / count)
    added = np.diff(drift, axis=0, prepend=0)  # the stream carries each correction to later sites
    return vectors - np.einsum("sk,skd->sd", added, found.patterns), float(np.abs(drift).max())
