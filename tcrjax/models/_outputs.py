"""Compare a model's outputs with and without edits, a batch at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from tcrjax.core import PADDING, Labels, encode, spread_over
from tcrjax.search import Progress

from ._batches import Batch, Documents, for_tokens, on_host, tokens_at
from ._scrubber import Scrubber

MASKED_SHARE = 0.15
ROWS_AT_ONCE = 64  # each is as wide as the vocabulary


def compare_outputs(
    outputs: Any,
    edits: Sequence[Scrubber],
    mask_token: int | None,
    seed: int,
    progress: Progress,
) -> tuple[Float[np.ndarray, "edits+1 3"], int]:
    """The loss, KL and change of no edit and of each, and how many outputs they are means of."""
    changes = [outputs.prepare(edit) for edit in (edits[0].only([]), *edits)]
    sums, counts = np.zeros((len(changes), 3)), np.zeros(3)
    random = np.random.default_rng(seed)
    for done, batch in enumerate(outputs.batches):
        progress("running the edits", done, len(outputs.batches))
        inputs, targets, used = _task(outputs, batch, mask_token, random)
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


def _task(
    outputs: Any, batch: Batch, mask_token: int | None, random: np.random.Generator
) -> tuple[Any, Any, Any]:
    """The inputs, what each output should be if that is known, and which outputs count."""
    if not isinstance(batch.inputs, dict):
        return batch.inputs, None, None
    inputs, used = _without_labels(outputs, batch.inputs), batch.mask
    targets, causal, tokens = batch.inputs.get("labels"), outputs.causal, "input_ids"
    if outputs.two_sided:  # the model makes its decoder's inputs from `labels`, one step late
        causal, tokens, mask_token = causal and targets is None, "decoder_input_ids", None
        used = outputs.watched.tokens.mask(inputs, decoder=True)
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
    if outputs.two_sided or not isinstance(inputs, dict):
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
    if (strangers := wanted[(wanted < 0) | (wanted >= classes)]).size:
        raise ValueError(
            f"`labels` holds {strangers[0]}, but the model has {classes} classes. Number them from "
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


def last_states(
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
        names = {n: _named(own, n, used) for n, own in batch.concept.items()}
        parts.append((*sides, documents.of(batch, len(used))[np.nonzero(used)[0]], *names.values()))
        if sum(len(part[0]) for part in parts) >= most:
            break
    before, after, sources, *columns = map(np.concatenate, zip(*parts, strict=True))
    concepts = {n: encode(own, n, ignore=np.nan) for n, own in zip(names, columns, strict=True)}
    return before, after, concepts, sources


def _named(labels: Any, name: str, used: np.ndarray) -> Any:
    """Each used row's label as its class's name or its value, and `None` if it has none."""
    own = jax.tree.map(lambda leaf: spread_over(np.asarray(leaf), used.shape, name)[used], labels)
    return encode(own, name).decoded()
