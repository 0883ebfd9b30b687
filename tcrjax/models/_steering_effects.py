"""Measure what steering does on held-out text, beside other edits of the same KL."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from tcrjax.concepts import TCR
from tcrjax.core import Grid, Progress, Shown, percent, quiet, seed_of
from tcrjax.core import plain as as_plain

from ._batches import Batch, Documents, each_batch, is_torch, on_host
from ._contrast import label_rows, slope_weights
from ._language import LanguageModel, rows_of
from ._passes import language_model
from ._steer import OPENING_BATCHES, ordinary_text
from ._steering import Steering
from ._trace import trace
from ._vectors import scaled

EDITS = {"steered": "Steered", "means": "Difference of means", "random": "Random"}
MEASURED_TOKENS, TOKENS_AT_ONCE = 1024, 512
SAMPLES, SHOWN, OPENING, NEW_TOKENS, TOP = 32, 8, 4, 24, 50


class Outcome(NamedTuple):
    """What one edit does at one strength. Likelihoods are mean logs for each token, in nats.

    Attributes:
        edit: "unedited", "steered", "means" or "random".
        kl: its divergence from the unedited model, for each token of ordinary text.
        toward, others: the likelihood of held-out texts of the steered class, and of the others.
        effects, errors: how much more the likelihood of a class rose than that of the others, with
            the other concepts held equal, and the standard error. The steered class comes first.
        distinct: the share of different bigrams within a sampled continuation.
        samples: some of those continuations.
    """

    edit: str
    strength: float
    kl: float
    toward: float
    others: float
    effects: dict[str, float]
    errors: dict[str, float]
    distinct: float
    samples: list[str]


class SteeringEffects(Shown):
    """The result of `steering_effects`.

    Attributes:
        outcomes: the unedited model's, and then each edit's at each strength.
        openings: what the samples continue.
        before, after: if concepts were kept, the TCR of the held-out texts at the last site,
            without the edit and at strength 1.
    """

    outcomes: tuple[Outcome, ...]
    openings: list[str]
    before: TCR | None
    after: TCR | None

    def _text(self) -> list[str | Grid]:
        summary = steering_summary(self)
        tables = [outcomes_table(summary), kept_table(summary)]
        return [*summary["headlines"], *(part for own in tables if own.rows for part in ("", own))]


def steering_effects(
    steering: Steering,
    model: Any,
    held_out: Iterable[Any],
    plain: Iterable[Any] | None = None,
    *,
    strengths: Sequence[float] = (-1, 0.5, 1, 2),
    tokenizer: Any = None,
    openings: Iterable[Any] | None = None,
    key: PRNGKeyArray | None = None,
    call: Any = None,
    progress: Progress = quiet,
) -> SteeringEffects:
    """Measure steering at several strengths, beside the difference of means and a random edit.

    Each of those two is scaled to the KL that the steering has at that strength.

    Args:
        held_out, plain: as `batches` and `plain` of `steer`, but texts that it did not see.
        strengths: at which to measure. Each takes three passes over `held_out`.
        tokenizer: whose `decode` turns the samples into text. Without it they show token ids.
        openings: the `inputs` that the samples continue. By default they continue the first four
            tokens of ordinary texts, or answer what an encoder reads in those.
        key: draws the random edit and the samples. By default, that of seed 0.
        call, progress: as for `scrub`.

    >>> model, batches, plain = tiny_language_model
    >>> steering = tcr.models.steer(model, batches, "high", plain)
    >>> found = tcr.models.steering_effects(steering, model, batches, plain, strengths=[1])
    >>> [own.edit for own in found.outcomes]
    ['unedited', 'steered', 'means', 'random']
    """
    if not len(strengths) or 0 in strengths:
        raise ValueError("`strengths` must hold numbers other than 0, such as [-1, 1].")
    # The seed differs from that of `steer`, whose own samples must not be drawn again.
    seed, given = seed_of(key, "steering_effects") + 2**32, list(held_out)
    batches = list(each_batch(given, "held_out"))
    running = language_model(model, batches[0], steering.sites, call)
    batches = list(running.prepared(batches))
    openings = None if openings is None else list(itertools.islice(openings, OPENING_BATCHES))
    progress("reading ordinary text", 0, 1)
    texts = ordinary_text(running, plain, openings, batches, MEASURED_TOKENS, seed)
    texts, first = itertools.tee(texts)
    prompts = _first_rows(running, running.ordinary(openings) if openings else first)
    start = None if openings else 1 if running.has_encoder else OPENING
    pieces = running.pieces(texts, seed)
    pieces = pieces[: running.count_holding(pieces, MEASURED_TOKENS)]

    progress("scaling the controls", 0, 1)
    spread, edits = np.asarray(steering.spread), [steering.at(own) for own in strengths]
    kls = running.divergences(list(map(np.asarray, edits)), pieces)
    noise = spread * np.random.default_rng(seed).normal(size=edits[0].shape)
    controls = [
        np.sign(strength) * own * np.linalg.norm(edit) / max(np.linalg.norm(own), 1e-30)
        for own in (np.asarray(steering.means), noise)
        for strength, edit in zip(strengths, edits, strict=True)
    ]
    controls, matched = scaled(running, controls, 1.025 * np.tile(kls, 2), pieces, spread)
    titles = [("unedited", 0), *itertools.product(EDITS, strengths)]
    each = zip(titles, [0, *edits, *controls], [0, *kls, *matched], strict=True)

    def text(ids: Any) -> str:
        ids = np.asarray(on_host(ids)).tolist()
        return tokenizer.decode(ids, skip_special_tokens=True) if tokenizer else str(ids)

    gaps, outcomes = _Gaps(running, batches, steering), list[Outcome]()
    for done, ((name, strength), vectors, kl) in enumerate(each):
        progress("running the edits", done, len(titles))
        runs = [running.continued(vectors, own, start, NEW_TOKENS, TOP, seed) for own in prompts]
        samples = [own for *_, new in runs for own in new]
        samples = [own[np.isin(own, running.ends).cumsum() == 0] for own in samples]
        bigrams = [list(itertools.pairwise(own)) for own in samples]
        shares = [len(set(own)) / len(own) for own in bigrams if own]
        written = float(np.mean(shares or np.nan)), list(map(text, samples[:SHOWN]))
        outcomes.append(Outcome(name, float(strength), float(kl), *gaps.of(vectors), *written))
    shown = [own for _, starts, _ in runs for own in starts]
    if running.has_encoder and "input_ids" in prompts[0].inputs:
        shown = [own for batch in prompts for own in batch.inputs["input_ids"]]
    tcrs = [
        _last_tcr(steering, model, given, own, call) if steering.keep else None for own in (0, 1)
    ]
    return SteeringEffects(tuple(outcomes), list(map(text, shown[:SHOWN])), *tcrs)


def _first_rows(model: LanguageModel, batches: Iterable[Batch]) -> list[Batch]:
    found, left = [], SAMPLES
    for batch in batches:
        found.append(rows_of(model, batch, slice(left)))
        if not (left := left - len(found[-1].mask)):
            break
    return found


def _last_tcr(steering: Steering, model: Any, batches: Any, strength: float, call: Any) -> TCR:
    with contextlib.ExitStack() as stack:
        if is_torch(model):
            stack.enter_context(steering.applied(model, strength))
        else:
            model = steering.wrap(model, strength)
        return trace(model, batches, steering.sites[-1:], call=call).tcrs[0]


class _Gaps:
    """Regresses the change of each held-out token's likelihood on its labels."""

    def __init__(self, model: LanguageModel, batches: Sequence[Batch], steering: Steering) -> None:
        names, documents = [steering.concept, *steering.keep], Documents()
        self.model, self.parts, rows, sources = model, [], [], []
        for batch in batches:
            used = model.later_tokens(batch)
            rows += label_rows(batch, names, used)
            sources.append(documents.of(batch, len(used))[np.nonzero(used)[0]])
            size = max(1, TOKENS_AT_ONCE // used.shape[1])
            self.parts += [
                rows_of(model, batch, slice(at, at + size)) for at in range(0, len(used), size)
            ]
        self.known = np.array([None not in own for own in rows])
        rows, self.sources = [own for own in rows if None not in own], np.concatenate(sources)
        self.weights, self.names, self.design = slope_weights(rows, 1, names, steering.toward)
        self.unedited = self._likelihoods(0)

    def _likelihoods(self, vectors: Any) -> Float[np.ndarray, "n"]:
        found = []
        for part in self.parts:
            ids, mask = self.model.tokens(part)
            places = np.flatnonzero(self.model.later_tokens(part)[mask])
            found.append(self.model.log_probabilities(vectors, part)[places - 1, ids[mask][places]])
        return np.concatenate(found, dtype=float)[self.known]

    def of(self, vectors: Any) -> tuple[float, float, dict[str, float], dict[str, float]]:
        found = self._likelihoods(vectors) if np.ndim(vectors) else self.unedited
        change, chosen = found - self.unedited, self.design[:, 0] == 1
        slopes = self.weights @ change
        residuals = change - self.design[:, :-1] @ slopes
        # The tokens of a document are not independent, so its errors are summed first.
        parts = self.weights * (residuals - residuals.mean())
        errors = [
            float(np.linalg.norm(np.bincount(self.sources[self.known], own))) for own in parts
        ]
        named = (dict(zip(self.names, own, strict=True)) for own in (slopes.tolist(), errors))
        return float(found[chosen].mean()), float(found[~chosen].mean()), next(named), next(named)


def steering_summary(found: SteeringEffects) -> dict[str, Any]:
    unedited, *others = found.outcomes
    nearest = min((own.strength for own in others), key=lambda strength: abs(strength - 1))
    steered, means, random = (own for own in others if own.strength == nearest)
    name = next(iter(steered.effects))
    effect, error = steered.effects[name], steered.errors[name]
    lines = [
        f"At strength {nearest:g} and a KL of {steered.kl:.3g}, held-out texts with {name!r} gain "
        f"{effect:.3f} ± {error:.3f} nats for each token on the others. At that KL the difference "
        f"of means gives {means.effects[name]:.3f}, and a random edit {random.effects[name]:.3f}."
    ]
    if effect * np.sign(nearest) <= 2 * error:
        lines.append("That does not show that it steers. Fit and measure on more texts.")
    if np.isfinite(steered.distinct + unedited.distinct):
        lines.append(
            f"In its continuations {percent(steered.distinct)} of the bigrams are distinct, "
            f"against {percent(unedited.distinct)} without the edit."
        )
    tcrs = {
        when: own and {"concepts": own.names, "scores": own.scores, "saddles": own.diagram[:, 0]}
        for when, own in {"before": found.before, "after": found.after}.items()
    }
    summary = {"headlines": lines, "outcomes": found.outcomes, "openings": found.openings}
    return as_plain(summary | tcrs)


def outcomes_table(summary: dict[str, Any]) -> Grid:
    outcomes = summary["outcomes"]
    names = list(outcomes[0]["effects"])
    rows = [
        [
            f"{EDITS[own['edit']]} at {own['strength']:g}" if own["strength"] else "Unedited",
            f"{own['kl']:.3f}",
            *(f"{own['effects'][name]:+.3f} ± {own['errors'][name]:.3f}" for name in names),
            *(f"{own[side]:.3f}" for side in ("toward", "others")),
            percent(own["distinct"]),
        ]
        for own in outcomes
    ]
    likelihoods = "Log-likelihood of the class", "Of the others"
    return Grid(["Edit", "KL", *names, *likelihoods, "Distinct bigrams"], rows)


def kept_table(summary: dict[str, Any]) -> Grid:
    both = [summary[when] for when in ("before", "after") if summary[when]]
    rows = [
        [name, *(f"{own[part][index]:.3f}" for part in ("scores", "saddles") for own in both)]
        for index, name in enumerate(both[0]["concepts"] if both else ())
    ]
    return Grid(["TCR at the last site", "R² before", "After", "Saddle before", "After"], rows)
