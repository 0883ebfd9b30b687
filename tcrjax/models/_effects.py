"""Measure what a scrubber costs a model on held-out documents, beside random edits."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from tcrjax.core import (
    PADDING,
    Grid,
    Labels,
    Progress,
    Shown,
    encode,
    plain,
    quiet,
    seed_of,
    spread_over,
)
from tcrjax.judging import Scorecard, scorecard
from tcrjax.wording import headlines, scorecard_summary

from ._batches import Batch, Documents, for_tokens, is_torch, on_host, tokens_at
from ._passes import outputs_of
from ._scrub import LEACE_DEFAULTS, scrub
from ._scrubber import Scrubber, settings_of

MASKED_SHARE = 0.15
ROWS_AT_ONCE = 64  # each is as wide as the vocabulary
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
        same_rank, same_size: the `Effect` of its two random controls.
        layers: the `Effect` of erasing at each point of the residual stream alone, or in JAX at
            each of the scrubber's sites alone.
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
        options: dict[str, Any] = dict.fromkeys(LEACE_DEFAULTS) | settings_of(scrubber.erasers[0])
        options |= {"offset": None, "in_turn": False, "call": call, "progress": progress}
        alone = scrub(model, train, None if is_torch(model) else scrubber.sites, **options)
        sites, edits = alone.sites, edits + [alone.only([site]) for site in alone.sites]
    figures, count = _compare_outputs(outputs, edits, mask_token, seed, progress)
    unedited, scrubbed, same_rank, same_size, *each = (Effect(*own) for own in figures.tolist())
    card = None
    if attacked:
        progress("attacking the output", 0, 1)
        before, after, concepts, sources = _last_states(outputs, scrubber, attacked)
        # Texts that start alike give equal rows. Treated as copies, they would join documents.
        card = scorecard(
            before, after, concepts, key=key, limit=limit, source=sources, copies=False
        )
    layers = dict(zip(sites, each, strict=True))
    return Effects(unedited, scrubbed, same_rank, same_size, layers, card, count)


def _compare_outputs(
    outputs: Any, edits: Sequence[Scrubber], mask_token: int | None, seed: int, progress: Progress
) -> tuple[Float[np.ndarray, "edits+1 3"], int]:
    """The mean loss, KL and change without an edit and with each, and the number of outputs."""
    changes = [outputs.prepare(edit) for edit in (edits[0].only([]), *edits)]
    sums, counts = np.zeros((len(changes), 3)), np.zeros(3)
    random = np.random.default_rng(seed)
    for done, batch in enumerate(outputs.batches):
        progress("running the edits", done, len(outputs.batches))
        inputs, targets, used = _prediction_task(outputs, batch, mask_token, random)
        for index, own in enumerate(changes):
            values, are_logits = outputs.predictions(own, inputs)
            flat = values.reshape(-1, values.shape[-1])
            if not index:
                rows, wanted = _counted(values, targets, used)
                base = outputs.log_softmax(flat[rows]) if are_logits else flat[rows]
                counts += len(base), len(base), 1 if are_logits else float((base**2).sum())
            for start in range(0, len(rows), ROWS_AT_ONCE):
                part = slice(start, start + ROWS_AT_ONCE)
                pair = base[part], flat[rows[part]]
                sums[index] += _distances(outputs, *pair, wanted and wanted[part], are_logits)
    if not counts[0]:
        raise ValueError("`held_out` has no token to predict. Give longer texts.")
    return sums / counts, int(counts[0])


def _prediction_task(
    outputs: Any, batch: Batch, mask_token: int | None, random: np.random.Generator
) -> tuple[Any, Any, Any]:
    """The inputs, what each output should be if that is known, and which outputs count."""
    if not isinstance(batch.inputs, dict):
        return batch.inputs, None, None
    inputs, used = _without_labels(outputs, batch.inputs), batch.mask
    targets, causal, tokens = batch.inputs.get("labels"), outputs.causal, "input_ids"
    if outputs.has_decoder:  # the model makes its decoder's inputs from `labels`, one step late
        causal, tokens, mask_token = causal and targets is None, "decoder_input_ids", None
        used = outputs.tokens.mask(inputs, decoder=True)
    causal = causal and tokens in inputs
    if targets is None and (causal or mask_token is not None):
        targets = np.asarray(on_host(inputs[tokens]))
        if mask_token is not None:
            hidden = random.random(targets.shape) < MASKED_SHARE
            inputs["input_ids"] = np.where(hidden, mask_token, targets)
            targets = np.where(hidden, targets, PADDING)
    if targets is None:
        return inputs, None, used
    targets = np.asarray(on_host(targets))
    if used is None or used.shape != targets.shape:
        used = np.ones(targets.shape, bool)
    known = np.asarray(used) & (targets != PADDING)
    if causal:  # each output is of the next token
        targets, known = (np.pad(own[:, 1:], ((0, 0), (0, 1))) for own in (targets, known))
    return inputs, targets, known & np.asarray(used)


def _without_labels(outputs: Any, inputs: Any) -> Any:
    if outputs.has_decoder or not isinstance(inputs, dict):
        return inputs
    return {name: own for name, own in inputs.items() if name != "labels"}


def _counted(values: Any, targets: Any, used: Any) -> tuple[np.ndarray, list[int] | None]:
    """The flat positions of the outputs that count, and what each should be."""
    fits = used is not None and used.shape == values.shape[:-1]
    if targets is not None and (not fits or targets.dtype.kind not in "iu"):
        raise ValueError(
            f"The model's outputs have shape {tuple(values.shape)}, and their labels are "
            f"{targets.dtype} of shape {used.shape}. Give `labels` a class for each, or drop it."
        )
    rows = np.flatnonzero(used if fits else np.ones(values.shape[:-1]))
    if targets is None:
        return rows, None
    wanted, classes = targets.ravel()[rows], values.shape[-1]
    if (unknown := wanted[(wanted < 0) | (wanted >= classes)]).size:
        raise ValueError(
            f"`labels` holds {unknown[0]}, but the model has {classes} classes. Number them from "
            f"0, and mark outputs that do not count with {PADDING}."
        )
    return rows, wanted.tolist()


def _distances(outputs: Any, base: Any, values: Any, targets: Any, are_logits: bool) -> list[float]:
    loss = kl = change = np.nan
    if are_logits:
        values = outputs.log_softmax(values)
        kl = float((outputs.exp(base) * (base - values)).sum())
        if targets is not None:
            loss = -float(values[np.arange(len(values)), targets].sum())
    else:
        change = float(((values - base) ** 2).sum())
    if not np.isfinite(kl if are_logits else change):
        raise ValueError("The model's outputs are NaN or infinite. Use float32.")
    return [loss, kl, change]


def _last_states(
    outputs: Any, scrubber: Scrubber, most: int
) -> tuple[np.ndarray, np.ndarray, dict[str, Labels], np.ndarray]:
    """Rows of the attacked site before and after the edit, their labels and their documents.

    If every label is a whole sequence's, a row is the mean of its tokens.
    """
    changes, documents = list(map(outputs.prepare, (scrubber.only([]), scrubber))), Documents()
    parts: list[Any] = []
    for given in outputs.batches:
        sides, given = [], given._replace(inputs=_without_labels(outputs, given.inputs))
        for own in changes:
            site, (batch, states) = outputs.states(own, given)
            states, used = tokens_at(site, states, batch.mask)
            used = np.asarray(used)
            if states.ndim == 3 and not any(map(for_tokens, batch.concept.values())):
                states = (states * used[..., None]).sum(1) / used.sum(1, keepdims=True).clip(1)
                used = used.any(1)
            sides.append(states[used])
        names = {n: _row_labels(own, n, used) for n, own in batch.concept.items()}
        parts.append((*sides, documents.of(batch, len(used))[np.nonzero(used)[0]], *names.values()))
        if sum(len(part[0]) for part in parts) >= most:
            break
    before, after, sources, *columns = map(np.concatenate, zip(*parts, strict=True))
    concepts = {n: encode(own, n, ignore=np.nan) for n, own in zip(names, columns, strict=True)}
    return before, after, concepts, sources


def _row_labels(labels: Any, name: str, used: np.ndarray) -> Any:
    """Each used row's label as its class's name or its value, and `None` if it has none."""
    own = jax.tree.map(lambda leaf: spread_over(np.asarray(leaf), used.shape, name)[used], labels)
    return encode(own, name).decoded()


def effects_summary(found: Effects) -> dict[str, Any]:
    summary = plain({name: getattr(found, name) for name in (*TITLES, "layers", "predictions")})
    card = found.scorecard and scorecard_summary(found.scorecard)
    lines = [_headline(summary)]
    if card:
        first, *rest = headlines(card, None, lambda *_: GUARD_THE_OUTPUT)
        lines += [f"At the model's output, {first}", *rest]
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
