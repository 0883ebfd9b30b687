"""The moments of a site's tokens, from batches of any length, and what a probe reads from them.

The host sums them in float64, since a model's first token may be thousands of times the others.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from tcrjax.core import Concepts, Layout, Sample, hosted
from tcrjax.erasers import Eraser
from tcrjax.numerics import Moments, sample_moments

from ._batches import Batch, TokenRows, for_tokens, rows_at, take

BLOCK = 1024  # rows are summed once so many wait, when a merge costs little beside their product
MAX_R2 = 1e-3
TOKENS = "tokens"
# As a share of a column's size. With fewer tokens than columns, a probe can fit rounding error.
ROUNDING = {"bfloat16": 2**-5, "float16": 2**-8}
LEAST_ROUNDING = 1e-4


class RunningMoments:
    """Moments of all rows, and for each concept that lacks some labels, of its labelled rows."""

    def __init__(self) -> None:
        self.layout = Layout()
        self.waiting: list[tuple[Any, Any, Any]] = []
        self.total: Moments | None = None
        self.labelled: dict[str, Moments | None] = {}

    def add(self, features: np.ndarray, concepts: Concepts) -> None:
        if self.layout.names not in ((), names := concepts.layout.names):
            raise ValueError(
                f"One batch has the concepts {list(self.layout.names)} and another {list(names)}. "
                "Give every batch the same concepts."
            )
        if concepts.layout != self.layout:  # a batch may lack some classes
            self._flush()
            self.layout = concepts.layout
        if len(features):
            every = np.ones((len(features), len(names)), bool)
            known = every if concepts.known is None else concepts.known
            self.waiting.append((features, concepts.columns, known))
        if sum(len(rows) for rows, *_ in self.waiting) >= BLOCK:
            self._flush()

    def _flush(self) -> None:
        if not self.waiting:
            return
        joined: Any = map(np.concatenate, zip(*self.waiting, strict=True))
        (features, columns, known), self.waiting = joined, []
        # In `total`, the columns of a concept that lacks labels only hold their place.
        concepts = Concepts(np.nan_to_num(columns), None, self.layout)
        for index, (name, rows) in enumerate(zip(self.layout.names, known.T, strict=True)):
            if name in self.labelled or not rows.all():
                part = _moments(features[rows], take(concepts.select([index]), rows))
                self.labelled[name] = merged([self.of(name), part])
        self.total = merged([self.total, _moments(features, concepts)])

    def all_rows(self) -> Moments | None:
        """For their mean and covariance."""
        self._flush()
        return self.total

    def of(self, name: str) -> Moments | None:
        """The moments of the rows that have this concept's label."""
        total = self.all_rows()
        return self.labelled[name] if name in self.labelled else total and total.select([name])


def _moments(features: Any, concepts: Concepts) -> Moments | None:
    weights: Any = np.ones(len(features))
    sample = Sample(features, concepts, weights)
    return hosted(sample_moments)(sample, exact=True) if len(features) else None


@hosted
def merged(parts: Sequence[Moments | None]) -> Moments | None:
    present = [part for part in parts if part]
    return functools.reduce(Moments.merge, present) if present else None


def require_labels(name: str, found: Moments | None) -> Moments:
    if found is None or not np.asarray(found.concept_variance).any():
        raise ValueError(
            f"The concept {name!r} has {'one value' if found else 'no label'} on all tokens that "
            "are not padding. Give batches in which it varies."
        )
    return found


class SiteMoments:
    """The moments of a site's tokens. With `pools`, also of each way to pool a text's tokens."""

    def __init__(self, site: str, pools: bool) -> None:
        self.site, self.pools, self.rounding = site, pools, LEAST_ROUNDING
        self.running = {TOKENS: RunningMoments()}

    def add(self, batch: Batch, values: Any) -> None:
        rows = rows_at(self.site, batch, values)
        self.rounding = ROUNDING.get(str(values.dtype).removeprefix("torch."), LEAST_ROUNDING)
        self.running[TOKENS].add(rows.features, rows.concepts)
        of_texts = [name for name, labels in batch.concept.items() if not for_tokens(labels)]
        if self.pools and of_texts and values.ndim == 3 and len(rows.features):
            for name, pooled in _pooled(rows, of_texts).items():
                self.running.setdefault(name, RunningMoments()).add(*pooled)

    def _each(self) -> Iterator[tuple[str, str, Moments | None]]:
        """Each kind of row, with each concept's name and moments."""
        tokens: Any = self.running[TOKENS].all_rows()
        for kind, running in self.running.items():
            rows: Any = running.all_rows()
            # A pooling may give all texts one row, as a causal model's first token does.
            if kind == TOKENS or rows.covariance.trace() > 1e-8 * tokens.covariance.trace():
                yield from ((kind, name, running.of(name)) for name in running.layout.names)

    def joined(self) -> Moments:
        """The tokens' covariance, with every cross-covariance that the edit must remove."""
        parts = [require_labels(name, found) for _, name, found in self._each()]
        tokens: Any = self.running[TOKENS].all_rows()
        variance: Any = np.concatenate([part.concept_variance for part in parts])
        mean: Any = np.concatenate([tokens.mean, 0 * variance])  # the labels' means are not used
        cross: Any = np.hstack([part.cross for part in parts])
        layout = Layout(part.layout[0] for part in parts)
        return Moments(tokens.count, mean, 0 * mean, tokens.covariance, cross, variance, layout)

    def require_guard(self, eraser: Eraser | None = None) -> None:
        """Raise if a probe reads a concept from these very rows, or from an `eraser`'s edit."""
        for kind, name, found in self._each():
            if found is None or not found.concept_variance.any():
                continue
            if not (score := _score(found, self.rounding, eraser)) <= MAX_R2:
                raise ValueError(
                    f"With the edits on, {name!r} can still be read from the {kind} at "
                    f"{self.site!r}, with an R² of {score:.2g}, where at most {MAX_R2} is allowed. "
                    "Either the model is random even in evaluation mode, or the concept lies in "
                    "differences too small for its float type. Turn the randomness off, or fit in "
                    "float32 on more varied texts."
                )


def _pooled(rows: TokenRows, names: list[str]) -> dict[str, Any]:
    _, starts, counts = np.unique(rows.sequences, return_index=True, return_counts=True)
    indices = [index for index, own in enumerate(rows.concepts.layout.names) if own in names]
    concepts = take(rows.concepts.select(indices), starts)
    means = np.add.reduceat(rows.features, starts, dtype=float) / counts[:, None]
    return {
        "texts' means": (means.astype(rows.features.dtype), concepts),
        "first tokens": (rows.features[starts], concepts),
        "last tokens": (rows.features[starts + counts - 1], concepts),
    }


def _score(found: Any, rounding: float, eraser: Eraser | None) -> float:
    """The R² of least squares, but for directions that vary no more than `rounding`."""
    covariance, cross = found.covariance, found.cross
    ridge = rounding**2 * (np.diag(covariance) + np.asarray(found.mean) ** 2)
    if eraser is not None:
        matrix = np.asarray(eraser.matrix, float)
        covariance, cross = matrix.T @ covariance @ matrix, matrix.T @ cross
    factor = scipy.linalg.cho_factor(covariance + np.diag(np.where(ridge > 0, ridge, 1)))
    slopes = scipy.linalg.cho_solve(factor, cross)
    explained = (slopes * (cross + ridge[:, None] * slopes)).sum()
    return float(explained / found.concept_variance.sum())
