"""Compare a PyTorch model's outputs with and without edits, a batch at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jaxtyping import Float

from tcrjax.core import Labels, encode, spread_over
from tcrjax.core._labels import PADDING
from tcrjax.erasers import Progress
from tcrjax.models._batches import Batch, Documents, each_batch, tokens_at
from tcrjax.models._scrubber import Scrubber

from ._flow import stream_sites
from ._hooks import evaluating, forward, hooked, read

MASKED_SHARE = 0.15
ROWS_AT_ONCE = 64  # each is as wide as the vocabulary


def compare_outputs(
    model: Any,
    edits: Sequence[Scrubber],
    batches: Sequence[Any],
    mask_token: int | None,
    seed: int,
    progress: Progress,
) -> tuple[Float[np.ndarray, "edits+1 3"], int]:
    """The loss, KL and change of no edit and of each, and how many outputs they are means of."""
    changes = [[], *(edit._changes() for edit in edits)]
    sums, counts = np.zeros((len(changes), 3)), np.zeros(3)
    random, outputs = np.random.default_rng(seed), 0
    for done, batch in enumerate(each_batch(batches, "held_out")):
        progress("running the edits", done, len(batches))
        inputs, targets, used = _task(model, batch, mask_token, random)
        for index, own in enumerate(changes):
            with evaluating(model), hooked(model, own):
                values, are_logits = _main_output(forward(model, inputs))
            if not index:
                rows, wanted = _counted(values, targets, used)
                base = values.flatten(0, -2)[rows].float()
                outputs += len(base)
                counts += len(base), len(base), 1 if are_logits else float(base.square().sum())
                base = base.log_softmax(-1) if are_logits else base
            for start in range(0, len(rows), ROWS_AT_ONCE):
                part = slice(start, start + ROWS_AT_ONCE)
                edited = values.flatten(0, -2)[rows[part]].float()
                sums[index] += _distances(base[part], edited, wanted and wanted[part], are_logits)
    if not outputs:
        raise ValueError("`held_out` has no token to predict. Give longer texts.")
    if np.isinf(sums).any():
        raise ValueError("An edit made the model's outputs NaN or infinite. Use float32.")
    return sums / counts, outputs


def _task(
    model: Any, batch: Batch, mask_token: int | None, random: np.random.Generator
) -> tuple[Any, Any, Any]:
    """The inputs, what each output should be if that is known, and which outputs count."""
    if not isinstance(batch.inputs, dict):
        return batch.inputs, None, None
    inputs, used = dict(batch.inputs), batch.mask
    targets = inputs.pop("labels", None)
    causal = "input_ids" in inputs and getattr(model, "can_generate", bool)()
    if targets is None and (causal or mask_token is not None):
        targets = inputs["input_ids"]
        if mask_token is not None:
            hidden = torch.as_tensor(random.random(targets.shape) < MASKED_SHARE).to(targets.device)
            inputs["input_ids"] = targets.masked_fill(hidden, mask_token)
            targets = targets.masked_fill(~hidden, PADDING)
    if targets is None:
        return inputs, None, used
    targets = torch.as_tensor(targets).cpu()
    if used is not None and used.shape == targets.shape:
        targets = targets.masked_fill(~torch.as_tensor(used), PADDING)
    if causal:
        targets = torch.nn.functional.pad(targets[:, 1:], (0, 1), value=PADDING)
    known = (targets != PADDING).numpy()
    return (
        inputs,
        targets,
        known & used if used is not None and used.shape == known.shape else known,
    )


def _counted(values: torch.Tensor, targets: Any, used: Any) -> tuple[np.ndarray, list[int] | None]:
    """The flat positions of the outputs that count, and what each should be."""
    fits = used is not None and used.shape == values.shape[:-1]
    if targets is not None and (not fits or targets.is_floating_point()):
        raise ValueError(
            f"The model's outputs have shape {tuple(values.shape)}, and their labels are "
            f"{targets.dtype} of shape {used.shape}. Give `labels` a class for each, or drop it."
        )
    rows = np.flatnonzero(used if fits else np.ones(values.shape[:-1]))
    return rows, None if targets is None else targets.flatten()[rows].tolist()


def _main_output(output: Any) -> tuple[torch.Tensor, bool]:
    """Logits if the model has them. A bare tensor is taken to be such."""
    logits = output if isinstance(output, torch.Tensor) else getattr(output, "logits", None)
    if logits is not None:
        return logits, logits.shape[-1] > 1  # one column is a score, which a softmax would hide
    if (states := getattr(output, "last_hidden_state", None)) is not None:
        return states, False
    raise ValueError("The model must return a tensor, `logits` or `last_hidden_state`.")


def _distances(base: Any, values: Any, targets: Any, are_logits: bool) -> list[float]:
    if not values.isfinite().all():
        return [np.inf] * 3
    if not are_logits:
        return [np.nan, np.nan, float((values - base).square().sum())]
    values = values.log_softmax(-1)
    loss = np.nan if targets is None else -float(values[range(len(values)), targets].sum())
    return [loss, float((base.exp() * (base - values)).sum()), np.nan]


def last_states(
    model: Any, scrubber: Scrubber, batches: Sequence[Any], most: int
) -> tuple[np.ndarray, np.ndarray, dict[str, Labels], np.ndarray]:
    """Rows of the last hidden state before and after the edit, their labels and their documents.

    If every label is a whole sequence's, a row is the mean of its tokens.
    """
    body = getattr(model, "base_model", model)
    if body is model and not hasattr(model, "config"):
        site = stream_sites(model)[-1]
    else:
        site = next(path for path, own in model.named_modules() if own is body)
    changes, documents = scrubber._changes(), Documents()
    parts: list[Any] = []
    for batch in each_batch(batches, "held_out"):
        sides = []
        for own in ([], changes):
            with evaluating(model), hooked(model, own):
                states = read(model, batch.inputs, {site: site})[site].float().numpy()
            states, used = tokens_at(site, states, batch.mask)
            if states.ndim == 3 and all(
                np.ndim(getattr(c, "values", c)) == 1 for c in batch.concept.values()
            ):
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
