"""BLUR: after LEACE, the noise that hides most of a concept for the variance that it costs."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    as_scalar,
    check_count,
    closed_form,
    closed_step,
    in_turn,
    iterate,
    needed,
    safe_divide,
    safe_sqrt,
    xp,
)
from tcrjax.editing import NoisyLinear

from ._catalogue import catalogued
from ._eraser import Eraser
from ._secret_noise import Secret, as_secret, noise_frequencies, noise_weights
from ._trim import contrasts, shifts, spread_axes
from ._white import Matrix, Whitened, leading, or_first, whitened

RATE_WEIGHT = 0.003  # of the information let through, beside the classes' differences
MOST_CONTRASTS = 8
FAINT = 0.01  # a share of signal for which a direction is not kept
STEPS, MAX_KEEP = 120, 256
GROWTH = 1.2  # of the step size, at most in one step
CAUTION = 0.7  # of the size that the last step would have allowed


@catalogued(
    "blur",
    guarantee="LEACE's linear guard, given the task if there is one, up to the noise's own chance "
    "correlation. Its lower nonlinear leakage is measured, not proved.",
    conditional=True,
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
    drop: int = 0,
    first: Eraser | None = None,
) -> Eraser:
    """Hide the concept from nonlinear attackers, by LEACE and then noise where it still shows.

    Directions in which the concept's classes differ in covariance get much noise, and those that
    hold the task or much variance get little. The noise is a secret, smooth function of the
    row, so rows that differ by rounding give the same output, in the input's coordinates. Keep the
    eraser as you would a key.

    Args:
        features, concept, weights: as for `leace`.
        task: labels to keep. Only what goes beyond them is erased.
        key, validation: not used.
        given: labels to erase beyond, in place of the task's.
        units: what counts as 1 in each column, when variance is weighed. By default the columns
            share a unit, but for any with over 30 times the median spread.
        secret: four uint32 words that decide the noise. By default the operating system draws them.
            A call under `jit` or `vmap` must pass them, and a new four for each eraser.
        strength: more gives up more of the representation for less leakage.
        steps: the number of updates of the noise.
        max_keep: the most directions kept at any strength.
        drop: how many directions first go whole, as in `trim`.
        first: the LEACE to start with, if it has been fitted already, as on more rows.

    >>> eraser = tcr.erasers.blur(features, concept, task=task)
    >>> np.allclose(eraser(features[:3]), eraser(features)[:3], atol=1e-3)
    True
    """
    strength = as_scalar(strength, "strength", 0, np.inf, strict=True)
    steps, max_keep = check_count(steps, "steps"), check_count(max_keep, "max_keep")
    drop = check_count(drop, "drop", 0)
    secret = as_secret(secret, features, concept, task, weights, key, given, strength)
    white = whitened(features, concept, task, given, weights, units, first=first)
    dropped = spread_axes(white)[0][:, :drop] if drop else None
    shared = channels(white, dropped, max_keep)
    return blurred(white, shared, best_channel(shared, strength, steps), secret)


class Channels(NamedTuple):
    """What the erasers of all strengths share, for one set of rows, in the coordinates `axes`."""

    axes: Matrix
    importance: Float[Array, "k"]
    shifts: Float[Array, "k k"]
    contrasts: Float[Array, "m k k"]
    settings: dict[str, int]


@closed_step
def channels(white: Whitened, dropped: Matrix | None = None, max_keep: int = MAX_KEEP) -> Channels:
    """`dropped` holds orthonormal directions of which nothing may pass."""
    importance, settings = white.importance, {"max_keep": max_keep, "drop": 0}
    if dropped is not None:
        others = xp.eye(len(dropped), dtype=dropped.dtype) - dropped @ dropped.T
        importance, settings["drop"] = others @ importance @ others, dropped.shape[1]
    importance, axes = leading(importance, max_keep)
    axes = axes * (importance > 1e-6 * importance[0])[None]
    rows = (white.sample.features @ axes).astype(np.float32)
    apart = _compressed(xp.concatenate(list(contrasts(white, rows))))
    return Channels(axes, importance, shifts(white, rows), apart, settings)


class Channel(NamedTuple):
    """The white directions that are kept, the share of signal in each, and each step's loss."""

    axes: Matrix
    signal: Float[Array, "r"]
    history: Float[Array, "steps"]
    strength: Float[Array, ""]

    @property
    def amplitude(self) -> Matrix:
        return self.axes * self.signal[None] ** 0.5


@closed_form
def blurred(white: Whitened, shared: Channels, channel: Channel, secret: Secret) -> Eraser:
    _, signal, history, strength = channel
    amplitude = channel.amplitude
    frequencies, phases, mixing = noise_weights(secret, noise_frequencies(white), len(signal))
    *before, last = white.white_stages(amplitude)
    noisy = NoisyLinear(last.matrix, frequencies, phases, mixing * safe_sqrt(1 - signal)[None])  # type: ignore[attr-defined]
    settings = {"strength": strength, "steps": len(history), "rank": (signal > 0).sum()}
    settings |= {"signal": signal.sum()} | shared.settings | white.settings
    return white.eraser("blur", [*before, noisy, white.restoring(amplitude.T)], history, **settings)


@closed_step
def best_channel(shared: Channels, strength: Any, steps: int = STEPS) -> Channel:
    """The share of signal `0 ≤ P ≤ I` to let through in white coordinates.

    The loss is `-tr(P gains) + strength (Σ tr(PΔPΔ) - RATE_WEIGHT log det(I - P))`. The sum
    over the contrasts is the leading term of the divergence between the classes' outputs. The last
    term is twice the information let through, which limits what covariances do not show. The steps
    are accelerated proximal ones, and without contrasts they end in reverse water-filling.
    """
    strength, apart = xp.asarray(strength, np.float32), shared.contrasts.astype(np.float32)
    gains = (xp.diag(shared.importance) - strength * shared.shifts).astype(np.float32)
    steepest = xp.linalg.eigvalsh((apart @ apart).sum(axis=0))[-1]
    price = strength * RATE_WEIGHT

    def size_for(curvature: Array) -> Array:
        return 1 / (2 * strength * curvature + 1e-3)

    def with_divergence(passed: Matrix) -> Float[Array, "2 k k"]:
        return xp.stack([passed, (apart @ passed @ apart).sum(axis=0)])

    def step(state: tuple[Array, ...], index: Any) -> tuple[tuple[Array, ...], Array]:
        now, earlier, size = state
        ahead = now + xp.asarray(index / (index + 3), np.float32) * (now - earlier)
        values, axes = in_turn(xp.linalg.eigh)(ahead[0] - size * (2 * strength * ahead[1] - gains))
        short, room = 1 - values, 4 * size * price
        root = xp.sqrt(short**2 + room)
        # Both are `(short + root) / 2`, each in the form that loses no digits.
        noise = xp.minimum(xp.where(short < 0, room / (root - short), short + root) / 2, 1)
        new = with_divergence((axes * (1 - noise)[None]) @ axes.T)
        loss = xp.vdot(new[0], strength * new[1] - gains) - price * xp.log(noise).sum()
        # The steepest directions stay shut, so the curvature that a step meets is far less.
        moved, turned = (xp.linalg.norm(own) for own in new - ahead)
        size = xp.minimum(GROWTH * size, CAUTION * size_for(safe_divide(turned, moved)))
        return (new, now, xp.maximum(size, size_for(steepest))), loss

    first = with_divergence(xp.zeros_like(gains))
    (last, *_), history = iterate(step, (first, first, size_for(steepest)), steps)
    signal, axes = leading(last[0].astype(shared.axes.dtype))
    kept = needed(or_first(signal >= FAINT))
    signal = xp.where(signal < FAINT, 0, xp.minimum(signal, 1))[kept]
    return Channel(shared.axes @ axes[:, kept], signal, history, strength)


def _compressed(apart: Float[Array, "l k k"]) -> Float[Array, "m k k"]:
    """The leading orthogonal mixtures. All of them together would give the same loss."""
    flat = apart.reshape(len(apart), -1)
    sizes, mixtures = leading(flat @ flat.T, MOST_CONTRASTS)
    mixtures = mixtures[:, needed(or_first(sizes > 1e-6 * sizes.sum()))]
    return (mixtures.T @ flat).reshape(-1, *apart.shape[1:])
