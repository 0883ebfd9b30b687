"""Fit the strongest steering vectors within a budget of KL divergence."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from tcrjax.core import Progress, as_scalar, check_count, quiet, seed_of

from ._batches import Batch, each_batch, on_host
from ._contrast import Contrast, contrast
from ._language import PIECE_TOKENS, LanguageModel, Vectors
from ._moments import ROUNDING
from ._passes import language_model
from ._steering import Steering
from ._vectors import MOST_DRIFT, MOST_ROUNDS, keeping, scaled, trained

METHODS = "trained", "means"
CHECKED_TOKENS, OPENING_BATCHES = 1536, 8


def steer(
    model: Any,
    batches: Iterable[Any],
    toward: Any,
    plain: Iterable[Any] | None = None,
    max_kl: float = 0.15,
    *,
    keep: Sequence[str] = (),
    method: str = "trained",
    sites: Sequence[str] | None = None,
    steps: int = 32,
    openings: Iterable[Any] | None = None,
    key: PRNGKeyArray | None = None,
    call: Any = None,
    progress: Progress = quiet,
) -> Steering:
    """Fit vectors that turn what a language model writes toward one class of a concept.

    The model is not changed. It must return the logits of each next token.

    Args:
        model, batches, call, progress: as for `scrub`. In a model with an encoder, the labels
            describe the decoder's texts.
        toward: the class to move toward, and away from all others.
        plain: yields the `inputs` of a few thousand tokens of ordinary text. Some of its texts
            train the vectors, and the others set their scale. By default the model writes them.
        max_kl: the most KL divergence from the unedited model, in nats for each token of the
            ordinary texts that did not train the vectors.
        keep: the batches' other concepts, which must not move.
        method: "trained", or "means" for the difference of means that training starts from.
        sites: module paths, whose outputs get a vector. By default every block of the decoder but
            the first, which llama.cpp cannot steer.
        steps: of training, each on about 100 tokens.
        openings: without `plain`, the `inputs` that the model continues, such as a chat's prompts.
            By default the first token of each labelled text.
        key: shuffles the ordinary text. By default, that of seed 0.

    >>> model, batches, plain = tiny_language_model
    >>> steering = tcr.models.steer(model, batches, "high", plain, max_kl=0.1)
    >>> steering.sites, [round(kl, 1) for kl in steering.kl]
    (('blocks.1', 'blocks.2'), [0.1, 0.1])
    """
    if method not in METHODS:
        raise ValueError(f"`method` must be one of {METHODS}, but is {method!r}.")
    max_kl, seed = float(as_scalar(max_kl, "max_kl", 0, strict=True)), seed_of(key, "steer")
    check_count(steps, "steps")
    total, stream = operator.length_hint(batches), each_batch(batches)
    head = list(itertools.islice(stream, OPENING_BATCHES))
    running = language_model(model, head[0], sites, call)
    head, stream = list(running.prepared(head)), running.prepared(stream)
    names = _names(head[0], [keep] if isinstance(keep, str) else keep)

    progress("reading ordinary text", 0, 1)
    wanted = CHECKED_TOKENS + (steps * PIECE_TOKENS if method == "trained" else CHECKED_TOKENS)
    pieces = running.pieces(ordinary_text(running, plain, openings, head, wanted, seed), seed)
    running.log_probabilities(0, pieces[0])  # which refuses any other kind of model
    found = contrast(running, itertools.chain(head, stream), names, str(toward), progress, total)
    held = min(running.count_holding(pieces, CHECKED_TOKENS), len(pieces) // 2)
    both = [found.means, -found.means]
    if method == "trained":
        both = trained(running, found, pieces[held:], max_kl, steps, progress)
    progress("measuring the KL", 0, 1)
    both, kls, drift = _within_budget(running, found, both, pieces[:held], max_kl)
    arrays = (jnp.asarray(own, jnp.float32) for own in (*both, found.means, found.spread))
    vectors, reverse, means, spread = arrays
    return Steering(
        vectors,
        reverse,
        means,
        spread,
        sites=running.sites,
        concept=names[0],
        toward=str(toward),
        keep=tuple(names[1:]),
        method=method,
        max_kl=max_kl,
        kl=tuple(kls.tolist()),
        drift=drift,
        layers=running.layers,
        biases=_biases(running, found, pieces[0]),
        architecture=running.architecture,
    )


def ordinary_text(
    model: LanguageModel,
    plain: Iterable[Any] | None,
    openings: Iterable[Any] | None,
    labelled: Sequence[Batch],
    tokens: int,
    seed: int,
) -> Iterable[Batch]:
    if plain is not None:
        return model.ordinary(plain)
    if openings is None:
        return model.own_samples(labelled, 1, tokens, seed)
    prompts = itertools.islice(model.ordinary(openings, "openings"), OPENING_BATCHES)
    return model.own_samples(list(prompts), None, tokens, seed)


def _names(batch: Batch, keep: Sequence[str]) -> list[str]:
    """The steered concept, and then the kept ones."""
    steered = [name for name in batch.concept if name not in keep]
    if len(steered) != 1 or not set(keep) <= set(batch.concept):
        raise ValueError(
            f"The batches have the concepts {list(batch.concept)}, and `keep` names {list(keep)}. "
            "Give them one concept to steer, and name each of the others in `keep`."
        )
    return [*steered, *dict.fromkeys(keep)]


def _within_budget(
    model: LanguageModel,
    found: Contrast,
    both: list[Vectors],
    pieces: Sequence[Batch],
    max_kl: float,
) -> tuple[list[Vectors], np.ndarray, float]:
    """The final vectors, with the KLs and the drift that were measured on just those."""
    if not found.patterns.size:
        return *scaled(model, both, [max_kl] * 2, pieces, found.spread), 0.0
    kls = None
    for _ in range(MOST_ROUNDS):
        corrected, drifts = zip(*(keeping(model, found, own, pieces) for own in both), strict=True)
        if max(drifts) > MOST_DRIFT:
            both, kls = list(corrected), None
        elif kls is None:
            both, kls = scaled(model, both, [max_kl] * 2, pieces, found.spread)
        else:
            return both, kls, max(drifts)
    raise ValueError(
        f"A kept concept's readout still moves by {max(drifts):.2g} of the gap between its "
        "classes. Lower the budget, or give more texts in which that concept varies."
    )


def _biases(model: LanguageModel, found: Contrast, piece: Batch) -> tuple[str, ...]:
    """For each site, a bias that its module adds last of all, as shown by changing it."""
    before, names = model.values(0, piece.inputs, {}), []
    for index, (site, stock) in enumerate(zip(model.sites, before, strict=True)):
        probe = found.spread[index] * np.linspace(0, 2, stock.shape[-1])
        rounding = ROUNDING.get(str(stock.dtype).removeprefix("torch."), 1e-4) * found.spread[index]

        def passes(name: str, index: int = index, probe: Any = probe, most: Any = rounding) -> bool:
            after = model.values(0, piece.inputs, {name: probe})[index]
            return bool(
                np.median(np.abs(np.asarray(on_host(after - before[index])) - probe)) < most
            )

        names.append(next(filter(passes, reversed(model.biases(site, len(probe)))), ""))
    return tuple(names)
