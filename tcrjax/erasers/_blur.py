"""BLUR: after LEACE, the noise that hides most of a concept for the variance that it costs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from tcrjax.core import as_scalar, check_count, require_concrete
from tcrjax.editing import Affine, NoisyLinear

from ._catalogue import catalogued
from ._eraser import Eraser
from ._secret_noise import Secret, as_secret, column_frequencies, noise_weights
from ._white import Matrix, Whitened, class_means, host_eraser, leading, whitened

RATE_WEIGHT = 0.003  # of the information let through, beside the classes' differences
PRIOR_ROWS = 200  # the weight with which a class covariance is shrunk toward the pooled one
MOST_CONTRASTS = 8
FAINT = 0.01  # a share of signal for which a direction is not kept
STEPS, MAX_KEEP = 300, 256


@catalogued(
    "blur",
    guarantee="LEACE's linear guard, given the task if there is one, up to the noise's own chance "
    "correlation. Its lower nonlinear leakage is measured, not proved.",
    conditional=True,
    traceable=False,
    stronger="double its strength, which is 1 by default",
)
def blur(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    given: Any = None,
    units: Any = None,
    secret: Any = None,
    strength: float = 1.0,
    steps: int = STEPS,
    max_keep: int = MAX_KEEP,
) -> Eraser:
    """Hide the concept from nonlinear attackers, by LEACE and then noise where it still shows.

    Directions in which the concept's classes differ in covariance get much noise, and those that
    hold the task or much variance get little. The noise is a secret, smooth function of the
    row, so rows that differ by rounding give the same output, in the input's coordinates. Keep the
    eraser as you would a key. It is fitted on the host.

    Args:
        features, concept, weights: as for `leace`.
        task: labels to keep. Only what goes beyond them is erased.
        key, validation: not used.
        given: labels to erase beyond, in place of the task's.
        units: what counts as 1 in each column, when variance is weighed. By default the columns
            share a unit, but for any with over 30 times the median spread.
        secret: four uint32 words that decide the noise. By default the operating system draws them.
        strength: more gives up more of the representation for less leakage.
        steps: the number of updates of the noise.
        max_keep: the most directions kept at any strength.

    >>> eraser = tcr.erasers.blur(features, concept, task=task)
    >>> np.allclose(eraser(features[:3]), eraser(features)[:3], atol=1e-3)
    True
    """
    require_concrete("blur", strength)
    strength = float(as_scalar(strength, "strength", 0, np.inf, strict=True))
    steps, max_keep = check_count(steps, "steps"), check_count(max_keep, "max_keep")
    secret = as_secret(secret)
    white = whitened("blur", features, concept, task, given, weights, units)
    return Channels(white, max_keep, units is not None).erasers(strength, [secret], steps)[0]


class Channels:
    """What the erasers of all strengths share, for one set of rows."""

    def __init__(self, white: Whitened, max_keep: int = MAX_KEEP, customised: bool = False) -> None:
        self.white = white
        self.settings = {"max_keep": max_keep} | white.settings(customised)
        self.importance, self.axes = leading(white.importance, max_keep)
        self.shifts = _shifts(white, self.axes)
        self.contrasts = _compressed(list(_contrasts(white, self.axes)), len(self.importance))
        self.frequencies = column_frequencies(white.centred, white.sizes)

    def erasers(
        self, strength: float, secrets: Sequence[Secret], steps: int = STEPS
    ) -> list[Eraser]:
        """The same channel, with the noise of each secret."""
        gains = np.diag(self.importance) - strength * self.shifts
        passed, history = best_channel(gains, self.contrasts, strength, steps)
        signal, axes = leading(passed)
        rank = int((signal >= FAINT).sum())
        signal, axes = np.minimum(signal[:rank], 1), self.axes @ axes[:, :rank]
        if not rank:  # an eraser that keeps nothing still needs a column
            signal, axes = np.zeros(1), np.zeros((len(axes), 1))
        white, amplitude = self.white, axes * np.sqrt(signal)
        settings: Any = {"strength": strength, "steps": steps, "rank": rank, "signal": signal.sum()}
        before = [*white.linear.stages, *white.cast(white.scale)]
        after = white.restoring(amplitude.T)

        def with_noise(secret: Secret) -> Eraser:
            frequencies, phases, mixing = noise_weights(secret, self.frequencies, len(signal))
            weights = white.read @ amplitude, frequencies, phases, mixing * np.sqrt(1 - signal)
            stages = [*before, NoisyLinear(*white.cast(*weights)), Affine(*after)]
            return host_eraser("blur", stages, *white.cast(history), **settings | self.settings)

        return [with_noise(secret) for secret in secrets]


def best_channel(
    gains: Float[np.ndarray, "k k"],
    contrasts: Float[np.ndarray, "m k k"],
    strength: float,
    steps: int,
) -> tuple[Matrix, Float[np.ndarray, "steps"]]:
    """The share of signal `0 ≤ P ≤ I` to let through in white coordinates, and each step's loss.

    The loss is `-tr(P gains) + strength (Σ tr(PΔPΔ) - RATE_WEIGHT log det(I - P))`. The sum
    over `contrasts` is the leading term of the divergence between the classes' outputs. The last
    term is twice the information let through, which limits what covariances do not show. The steps
    are accelerated proximal ones, and without contrasts they end in reverse water-filling.
    """
    gains, contrasts = gains.astype(np.float32), contrasts.astype(np.float32)
    steepest = np.linalg.eigvalsh((contrasts @ contrasts).sum(axis=0)).max(initial=0)
    size, price = 1 / (2 * strength * float(steepest) + 1e-3), strength * RATE_WEIGHT
    passed = apart = earlier = earlier_apart = np.zeros_like(gains)
    history = []
    for step in range(steps):
        momentum = step / (step + 3)
        slope = 2 * strength * (apart + momentum * (apart - earlier_apart)) - gains
        values, axes = np.linalg.eigh(passed + momentum * (passed - earlier) - size * slope)
        short = 1 - values.astype(float)
        noise = np.minimum((short + np.sqrt(short**2 + 4 * size * price)) / 2, 1)
        earlier, passed = passed, (axes * (1 - noise).astype(np.float32)) @ axes.T
        earlier_apart, apart = apart, (contrasts @ passed @ contrasts).sum(axis=0)
        history.append(np.vdot(passed, strength * apart - gains) - price * np.log(noise).sum())
    return passed.astype(float), np.array(history)


def _contrasts(white: Whitened, axes: Matrix) -> Iterator[Matrix]:
    """How each concept class's covariance departs from the others', in each task class."""
    rows, tasks = white.sample.features @ axes, white.task_classes
    weights = white.sample.weights / white.sample.weights.mean()
    for index in range(len(white.sample.layout)):
        classes = white.concept_classes(index)
        sizes = np.zeros((tasks.max() + 1, classes.max() + 1))
        sums = np.zeros((*sizes.shape, rows.shape[1], rows.shape[1]))
        for cell in np.ndindex(sizes.shape):
            own = (tasks == cell[0]) & (classes == cell[1])
            sizes[cell], sums[cell] = weights[own].sum(), (rows[own].T * weights[own]) @ rows[own]
        pooled = sums.sum(axis=0) / np.maximum(sizes.sum(axis=0), 1e-300)[:, None, None]
        covariances = (sums + PRIOR_ROWS * pooled) / (sizes + PRIOR_ROWS)[..., None, None]
        # A task class counts by its classes' harmonic mean size, its effective sample size.
        counts = [own[own > 0] for own in sizes]
        effective = np.array([len(own) / (1 / own).sum() if len(own) > 1 else 0 for own in counts])
        for task in np.flatnonzero(effective):
            present = covariances[task, sizes[task] > 0]
            share = effective[task] / effective.sum() / len(present)
            yield from 2 * np.sqrt(share) * (present - present.mean(axis=0))


def _shifts(white: Whitened, axes: Matrix) -> Matrix:
    """The scatter of the means of each continuous concept's quarters, which LEACE does not join."""
    sample, scatter = white.sample, np.zeros((axes.shape[1],) * 2)
    for index in (index for index, own in enumerate(sample.layout) if own.classes is None):
        means = class_means(sample.features @ axes, white.concept_classes(index), sample.weights)
        # In a divergence, a squared gap of means counts twice as much as one of covariances.
        scatter += 8 * np.atleast_2d(np.cov(means.T, ddof=0))
    return scatter


def _compressed(contrasts: list[Matrix], width: int) -> Float[np.ndarray, "m k k"]:
    """The leading orthogonal mixtures. All of them together would give the same loss."""
    flat = np.reshape(contrasts, (len(contrasts), width * width))
    sizes, mixtures = leading(flat @ flat.T, MOST_CONTRASTS)
    mixtures = mixtures[:, sizes > 1e-9 * sizes.sum()]
    return (mixtures.T @ flat).reshape(mixtures.shape[1], width, width)
