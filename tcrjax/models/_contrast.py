"""How the texts of one class differ from the others, with the kept concepts held equal."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from tcrjax.core import Progress, class_key, encode, few, spread_over

from ._batches import Batch, for_tokens
from ._language import LanguageModel, Vectors

Row = tuple[Any, ...]  # the label of the steered concept, and then of each kept one


class Contrast(NamedTuple):
    """The slopes of regressions on the labels. With nothing kept, they are differences of means.

    Attributes:
        means: the slope of each site's values on the steered class.
        spread: a typical standard deviation of each site's values.
        patterns: their slopes on each column of the kept concepts.
        readouts: linear probes that give 1 for their own pattern, and 0 for `means` and the rest.
        words: the tokens of the texts.
        slopes: those of each word's share, on the steered class and then on the kept columns.
            Each row's sizes sum to 1.
        shares: each word's share of the texts.
    """

    means: Vectors
    spread: Float[np.ndarray, "sites 1"]
    patterns: Float[np.ndarray, "sites k d"]
    readouts: Float[np.ndarray, "sites k d"]
    words: Int[np.ndarray, "w"]
    slopes: Float[np.ndarray, "1+k w"]
    shares: Float[np.ndarray, "w"]


def label_rows(batch: Batch, names: Sequence[str], used: np.ndarray) -> list[Row]:
    """The labels of each used token. An unknown one is `None`."""
    if missing := [name for name in names if name not in batch.concept]:
        raise ValueError(f"A batch has no labels of {missing[0]!r}. Give every batch the same.")

    def spread(name: str) -> Any:
        given = batch.concept[name]
        labels = encode(given, name, used=used if for_tokens(given) else True)
        return jax.tree.map(lambda own: spread_over(np.asarray(own), used.shape, name), labels)

    return list(zip(*(spread(name)[used].decoded().tolist() for name in names), strict=True))


def slope_weights(
    rows: Sequence[Row], counts: Any, names: Sequence[str], toward: str
) -> tuple[Float[np.ndarray, "k n"], list[str], Float[np.ndarray, "n k+1"]]:
    """What turns sums over rows into least-squares slopes, each slope's name, and the design."""
    steered, *kept = zip(*rows, strict=True) if rows else [()]
    chosen = np.array([class_key(str(own)) == class_key(toward) for own in steered], float)
    if not chosen.any() or chosen.all():
        raise ValueError(
            f"Steering needs texts of the class {toward!r} and of others, but the labels of "
            f"{names[0]!r} are {few(sorted(set(map(repr, steered)))) or 'missing'}. Name one of "
            "two or more classes."
        )
    columns = {f"{names[0]}: {toward}": chosen}
    for name, own in zip(names[1:], kept, strict=True):
        if len(classes := sorted(set(own))) < 2:
            raise ValueError(
                f"The kept concept {name!r} has one value. Give texts where it varies."
            )
        if isinstance(classes[0], float):  # two standard deviations are as far apart as two classes
            columns[name] = (np.array(own) - np.mean(own)) / (2 * np.std(own))
        else:
            columns |= {
                f"{name}: {one}": np.array([at == one for at in own]) for one in classes[1:]
            }
    design = np.column_stack([*columns.values(), np.ones(len(rows))])
    if np.linalg.matrix_rank(design) == np.linalg.matrix_rank(design[:, 1:]):
        raise ValueError(
            f"In these texts {few(list(map(repr, names[1:])))} determines {names[0]!r}, so one "
            "cannot move without the other. Add texts in which they disagree, or keep less."
        )
    gram = (design.T * counts) @ design
    return (np.linalg.pinv(gram, rcond=1e-10) @ design.T)[:-1], list(columns), design


def contrast(
    model: LanguageModel,
    batches: Iterable[Batch],
    names: Sequence[str],
    toward: str,
    progress: Progress,
    total: int,
) -> Contrast:
    """From one pass, which keeps a sum for each combination of labels."""
    groups: dict[Row, int] = {}
    sums: dict[int, Any] = {}
    squares, members, present = np.zeros(()), [], []
    for done, batch in enumerate(batches):
        progress("comparing the classes", done, total)
        used, states = model.later_tokens(batch), model.states(0, batch)
        rows = label_rows(batch, names, used)
        own = np.array([-1 if None in row else groups.setdefault(row, len(groups)) for row in rows])
        for group in set(own.tolist()) - {-1}:
            part = states[:, own == group].astype(float)
            sums[group], squares = sums.get(group, 0) + part.sum(1), squares + (part**2).sum(1)
        # A word counts once in a text, so that no text which repeats it can make it matter.
        found = np.column_stack([own, model.tokens(batch)[0][used], np.nonzero(used)[0]])
        present.append(np.unique(found[own >= 0], axis=0)[:, :2].astype(int))
        members.append(own[own >= 0].astype(int))
    counts, (owners, ids) = np.bincount(np.concatenate(members)), np.concatenate(present).T
    weights, *_ = slope_weights(list(groups), counts, names, toward)
    totals = np.stack([sums[group] for group in range(len(groups))], 1)
    slopes, mean = weights @ totals, totals.sum(1) / counts.sum()
    variance = (squares / counts.sum() - mean**2).clip(0)
    if not (spread := np.sqrt(np.median(variance, 1, keepdims=True))).all():
        raise ValueError("A site has the same values for every token. Name others with `sites=`.")
    whitened = slopes / (variance + 1e-3 * spread**2)[:, None]
    readouts = np.linalg.pinv(whitened @ slopes.swapaxes(1, 2), rcond=1e-10) @ whitened

    words, places = np.unique(ids, return_inverse=True)
    each = slope_weights(list(groups), np.bincount(owners), names, toward)[0][:, owners]
    slope, noise = (np.array([np.bincount(places, own**power) for own in each]) for power in (1, 2))
    shrunk = slope**3 / (slope**2 + noise + 1e-300)  # toward 0, as far as it may be chance
    shrunk /= np.abs(shrunk).sum(1, keepdims=True) + 1e-300
    shares = (np.bincount(places) + 2) / len(ids)
    return Contrast(slopes[:, 0], spread, slopes[:, 1:], readouts[:, 1:], words, shrunk, shares)
