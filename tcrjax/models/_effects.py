"""Did the edit matter? What it costs a model on held-out documents, beside controls."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from tcrjax.core import Grid, Shown, plain, seed_of
from tcrjax.judging import Scorecard, scorecard
from tcrjax.search import Progress, quiet
from tcrjax.wording import headlines, scorecard_summary

from ._batches import is_torch
from ._outputs import compare_outputs, last_states
from ._passes import outputs_of
from ._scrub import scrub
from ._scrubber import Scrubber
from ._solve import RESTRAINT, Recipe

TITLES = {
    "unedited": "Unedited",
    "scrubbed": "Scrubbed",
    "same_rank": "Random, of the same rank",
    "same_size": "Random, of the same size",
}


class Effect(NamedTuple):
    """One edit's cost, for each token or sequence that the model predicts. NaN if it has none.

    Attributes:
        loss: the cross-entropy of the next or the masked token, or of `inputs["labels"]`, in nats.
        kl: the KL divergence of its predictions from the unedited model's, in nats.
        change: the squared change of the last hidden state over its squared length, for a model
            that gives no logits.

    >>> tcr.models.Effect(loss=3.5, kl=0.0, change=float("nan")).loss
    3.5
    """

    loss: float
    kl: float
    change: float


class Effects(Shown):
    """The result of `effects`.

    Attributes:
        unedited, scrubbed: the `Effect` of no edit, and of the scrubber.
        same_rank, same_size: of its two random controls.
        layers: by site, of erasing at that point of the residual stream alone; in JAX, at that one
            of the scrubber's sites.
        scorecard: whether the concept can still be read at the output.
        predictions: how many tokens or sequences each figure is the mean of.
    """

    unedited: Effect
    scrubbed: Effect
    same_rank: Effect
    same_size: Effect
    layers: dict[str, Effect]
    scorecard: Scorecard | None
    predictions: int

    def _text(self) -> list[str | Grid]:
        summary = effects_summary(self)
        tables = [effects_table(summary), layers_table(summary)]
        return [*summary["headlines"], *(part for own in tables if own.rows for part in ("", own))]


def effects(
    scrubber: Scrubber,
    model: Any,
    held_out: Iterable[Any],
    *,
    key: PRNGKeyArray | None = None,
    train: Iterable[Any] | None = None,
    mask_token: int | None = None,
    output: str | None = None,
    attacked: int = 6000,
    limit: float = 0.1,
    call: Any = None,
    progress: Progress = quiet,
) -> Effects:
    """Measure what a scrubber does to a model's predictions, beside random edits.

    Args:
        held_out: batches as for `trace`, of documents that the scrubber did not see. If their
            inputs hold `labels`, those give the loss, and the model does not get them.
        key: draws the controls. By default, that of seed 0.
        train: the fitting batches. With them, the concept is also erased at each layer alone.
        mask_token: the id of a masked language model's mask, which then hides 15% of the tokens.
        output: the module path that the scorecard attacks. By default a PyTorch model's last
            hidden state, and what a JAX model returns.
        attacked: about how many of its rows the scorecard gets. 0 skips it.
        limit: as for `tcr.scorecard`.
        call, progress: as for `scrub`. A JAX model, or `call`, must return logits.

    >>> model, batches = tiny_model
    >>> found = tcr.models.effects(tcr.models.scrub(model, batches), model, batches, attacked=0)
    >>> found.scrubbed.kl > found.unedited.kl == 0
    True
    """
    if not scrubber.sites:
        raise ValueError("`scrubber` has no sites. Pass one that edits something.")
    outputs = outputs_of(model, held_out, output, call)
    seed = seed_of(key, "effects")
    key = jax.random.key(seed)
    edits = [scrubber, scrubber.control(key), scrubber.control(key, same_size=True)]
    sites: tuple[str, ...] = ()
    if train is not None:
        method, _, options = Recipe.of(scrubber.erasers[0])
        options = dict.fromkeys(RESTRAINT) | options | {"call": call, "progress": progress}
        named = None if is_torch(model) else scrubber.sites
        alone = scrub(model, train, named, method, in_turn=False, **options)
        sites, edits = alone.sites, edits + [alone.only([site]) for site in alone.sites]
    figures, count = compare_outputs(outputs, edits, mask_token, seed, progress)
    unedited, scrubbed, same_rank, same_size, *each = (Effect(*own) for own in figures.tolist())
    card = None
    if attacked:
        progress("attacking the output", 0, 1)
        before, after, concepts, sources = last_states(outputs, scrubber, attacked)
        # Texts that start alike give equal rows, which as copies would join all their documents.
        card = scorecard(
            before, after, concepts, key=key, limit=limit, source=sources, copies=False
        )
    layers = dict(zip(sites, each, strict=True))
    return Effects(unedited, scrubbed, same_rank, same_size, layers, card, count)


def effects_summary(found: Effects) -> dict[str, Any]:
    summary = plain({name: getattr(found, name) for name in (*TITLES, "layers", "predictions")})
    card = found.scorecard and scorecard_summary(found.scorecard)
    lines = headlines(card, None, lambda *_: GUARD_THE_OUTPUT) if card else []
    lines = [
        _headline(summary),
        *([f"At the model's output, {lines[0]}"] if card else []),
        *lines[1:],
    ]
    return summary | {"scorecard": card, "headlines": lines}


GUARD_THE_OUTPUT = (
    "if the output itself must not show it, fit an eraser on the output, since scrubbing only "
    "keeps it from being read linearly at each site"
)


def _headline(summary: dict[str, Any]) -> str:
    base, *edits = (summary[name] for name in TITLES)
    if base["loss"] is not None:
        own, rank, size = (f"{edit['loss'] / base['loss'] - 1:+.1%}" for edit in edits)
        what = f"the held-out loss by {own}, from {base['loss']:.3f} to {edits[0]['loss']:.3f} nats"
    elif base["kl"] is not None:
        own, rank, size = (f"{edit['kl']:.3g}" for edit in edits)
        what = f"the held-out predictions by a KL divergence of {own} nats"
    else:
        own, rank, size = (f"{edit['change']:.1%}" for edit in edits)
        what = f"the held-out output by {own} of its squared length"
    return (
        f"Scrubbing changes {what}. Removing as many random directions gives {rank}, and moving "
        f"each token as far in a random direction gives {size}."
    )


def _table(title: str, rows: dict[str, dict[str, Any]], base: dict[str, Any]) -> Grid:
    columns = {
        "Loss (nats)": ("loss", lambda value: f"{value:.3f}"),
        "Rise": ("loss", lambda value: f"{value / base['loss'] - 1:+.1%}"),
        "KL (nats)": ("kl", lambda value: f"{value:.4f}"),
        "Change of the output": ("change", lambda value: f"{value:.2%}"),
    }
    shown = {header: own for header, own in columns.items() if base[own[0]] is not None}
    cells = [[name, *(show(row[of]) for of, show in shown.values())] for name, row in rows.items()]
    return Grid([title, *shown], cells)


def effects_table(summary: dict[str, Any]) -> Grid:
    rows = {title: summary[name] for name, title in TITLES.items()}
    return _table(f"Over {summary['predictions']:,} held-out outputs", rows, summary["unedited"])


def layers_table(summary: dict[str, Any]) -> Grid:
    return _table("Erased only at", summary["layers"], summary["unedited"])
