"""Measure what a fitted scrubber leaves of the concept, where the branches read it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.linalg

from tcrjax.erasers import Eraser
from tcrjax.search import Progress

from ._batches import Rows, Seen, for_tokens, rows_at
from ._tally import Tally, take

MOST_LEFT = 1e-3  # of R²
MEMORY = 2**32  # bytes for the moments of one pass
TOKENS = "tokens"
# As a share of a column's size. With fewer tokens than columns, a probe can fit rounding error.
ROUNDING = {"bfloat16": 2**-5, "float16": 2**-8}
FAINTEST = 1e-4


class SiteTally:
    """The moments of a site's tokens. At an output, also of each way to pool a text's tokens."""

    def __init__(self, site: str, pools: bool) -> None:
        self.site, self.pools, self.rounding = site, pools, FAINTEST
        self.tallies = {TOKENS: Tally()}

    def add(self, seen: Seen) -> None:
        batch, values = seen
        rows = rows_at(self.site, values, batch)
        self.rounding = ROUNDING.get(str(values.dtype).removeprefix("torch."), FAINTEST)
        self.tallies[TOKENS].add(rows.features, rows.concepts)
        whole = [name for name, own in batch.concept.items() if not for_tokens(own)]
        if self.pools and whole and values.ndim == 3 and len(rows.features):
            for name, (features, concepts) in _pooled(rows, whole).items():
                self.tallies.setdefault(name, Tally()).add(features, concepts)

    def varying(self) -> dict[str, Tally]:
        """Without a pooling that gives all texts one row, as a causal model's first token does."""
        found: Any = {name: own.all_rows() for name, own in self.tallies.items()}
        least = found[TOKENS] and 1e-8 * found[TOKENS].covariance.trace()
        kept = (name for name in found if name == TOKENS or found[name].covariance.trace() > least)
        return {name: self.tallies[name] for name in kept}

    def require_guard(self, eraser: Eraser | None = None) -> None:
        """Raise if a probe reads a concept from these very rows, or from an `eraser`'s edit."""
        for rows, tally in self.varying().items():
            for name in tally.names:
                if (found := tally.of(name)) is None or not found.concept_variance.any():
                    continue
                if not (score := _score(found, self.rounding, eraser)) <= MOST_LEFT:
                    raise ValueError(
                        f"With the edits on, {name!r} can still be read from the {rows} at "
                        f"{self.site!r}, with an R² of {score:.2g}, where at most {MOST_LEFT} is "
                        "allowed. Either the model is random even in evaluation mode, or the "
                        "concept lies in differences too faint for its floats. Turn the randomness "
                        "off, or fit on more texts that are less alike, in float32."
                    )


def _pooled(rows: Rows, names: list[str]) -> dict[str, Any]:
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


def check(passes: Any, erasers: Mapping[str, Eraser], total: int, progress: Progress) -> None:
    """Raise if, with all edits on, any reader can still read a concept from the fitting tokens."""
    sizes = np.cumsum([8 * own.widths[-1] ** 2 for own in erasers.values()]) // MEMORY
    for part in np.unique(sizes):
        sites = [site for site, own in zip(erasers, sizes, strict=True) if own == part]
        tallies: dict[str, SiteTally] = {}
        for done, found in enumerate(passes.edited(erasers, sites)):
            progress("checking the edits", done, total)
            for site, seen in found.items():
                pools = site in erasers and passes.is_output(site)
                tallies.setdefault(site, SiteTally(site, pools)).add(seen)
        for tally in tallies.values():
            tally.require_guard()
