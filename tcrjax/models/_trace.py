"""The TCR of every site of a model, from one pass."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from tcrjax.concepts import PENALTIES, TCR, describe_folds
from tcrjax.core import Grid, Progress, Shown, check_count, hosted, plain, quiet, to_jax

from ._batches import Batch, Documents, TokenRows, for_tokens, rows_at, take
from ._moments import RunningMoments, _pooled, merged, require_labels
from ._passes import passes_of

LEAST_R2 = 0.01  # an R² below which a concept is not said to be born
# Beside a massive first token, the others vary by a tiny share of a column's variance.
LEAST_PENALTY = 1e-10
POOLINGS = {"mean": "texts' means", "cls": "first tokens", "last": "last tokens", "none": ""}


class Trace(Shown, Mapping[str, TCR]):  # type: ignore[misc]
    """A mapping from each site to its TCR, from `trace`.

    Attributes:
        tcrs, sites: in the order in which the model runs them.
        held_out: whether each score is from documents that its probe did not see.
        tokens, documents: how many the first site had.
        pooling: the one that was used.

    >>> traced = tcr.models.trace(*tiny_model)
    >>> traced["layers.1"].names, traced.scores.shape
    (('concept',), (2, 1))
    """

    tcrs: tuple[TCR, ...]
    sites: tuple[str, ...] = eqx.field(static=True)
    held_out: bool = eqx.field(static=True)
    tokens: int = eqx.field(static=True)
    documents: int = eqx.field(static=True)
    pooling: str = eqx.field(static=True)

    def __getitem__(self, site: str) -> TCR:
        return dict(zip(self.sites, self.tcrs, strict=True))[site]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.sites)

    @property
    def names(self) -> tuple[str, ...]:
        return self.tcrs[0].names

    @property
    def scores(self) -> Float[np.ndarray, "sites k"]:
        """Each concept's R² at each site."""
        return np.stack([own.scores for own in self.tcrs])

    @property
    def born(self) -> dict[str, str | None]:
        """For each concept, the first site with half its highest R²; `None` if that is under 1%."""
        return {
            name: self.sites[(own >= own.max() / 2).argmax()] if own.max() >= LEAST_R2 else None
            for name, own in zip(self.names, self.scores.T, strict=True)
        }

    def _text(self) -> list[str | Grid]:
        summary = trace_summary(self)
        return [summary["title"], trace_table(summary), *summary["headlines"]]


def trace(
    model: Any,
    batches: Iterable[Any],
    sites: Sequence[str] | None = None,
    *,
    pooling: str | None = None,
    held_out: bool = True,
    folds: int = 5,
    call: Any = None,
    progress: Progress = quiet,
) -> Trace:
    """Measure concepts at each site of a model, in one pass that keeps only moments.

    Args:
        model, batches, call, progress: as for `scrub`. A batch may have a third part, which names
            each sequence's document. By default each sequence is its own.
        sites: as for `scrub`. By default a PyTorch model's residual stream: what enters its first
            block, and what leaves each.
        pooling: how a text's tokens become one row: their "mean", the first ("cls") or the "last".
            With "none" each token is a row. By default "mean", unless tokens have their own labels.
        held_out: score each row by a ridge probe that was fitted on other documents. Otherwise
            a probe can score by recognising documents, or by chance.
        folds: how many folds the documents are split into. Each keeps its own moments.

    >>> tcr.models.trace(*tiny_model).born
    {'concept': 'layers.1'}
    """
    if pooling is not None and pooling not in POOLINGS:
        raise ValueError(f"`pooling` must be one of {list(POOLINGS)}, but is {pooling!r}.")
    count = check_count(folds, "folds", 2) if held_out else 1
    total = operator.length_hint(batches)
    passes = passes_of(model, batches, sites, call, stream=True)
    moments = {site: [RunningMoments() for _ in range(count)] for site in passes.sites}
    documents, tokens = Documents(), 0
    for done, found in enumerate(passes.unedited()):
        progress("running the model", done, total)
        fold_of = None
        for site, own in moments.items():
            batch, values = found[site]
            of_tokens = rows_at(site, batch, values)
            if fold_of is None:
                fold_of = assign_folds(documents.of(batch, of_tokens.batch_size), count)
                tokens += len(of_tokens.features)
                of_texts = values.ndim == 3 and not any(map(for_tokens, batch.concept.values()))
                pooling = pooling or ("mean" if of_texts else "none")
            features, concepts, sequences, _ = _pooled_rows(of_tokens, batch, pooling)
            for fold, running in enumerate(own):
                rows = fold_of[sequences] == fold
                running.add(features[rows], take(concepts, rows))
    if documents.count < count:
        raise ValueError(
            f"Held-out scores need at least {count} documents, but there are {documents.count}. "
            "Add documents, or name a `source` that splits them more finely."
        )
    tcrs = []
    for done, site in enumerate(passes.sites):
        progress("fitting probes", done, len(passes.sites))
        tcrs.append(_describe(moments.pop(site)))
    return Trace(tuple(tcrs), tuple(passes.sites), held_out, tokens, documents.count, str(pooling))


def _pooled_rows(rows: TokenRows, batch: Batch, pooling: Any) -> TokenRows:
    if pooling == "none" or not len(rows.features):
        return rows
    if by_token := [name for name, labels in batch.concept.items() if for_tokens(labels)]:
        raise ValueError(
            f"The concept {by_token[0]!r} has a label for each token, so the tokens cannot be "
            "pooled. Give each text one label, or set the pooling to 'none'."
        )
    features, concepts = _pooled(rows, list(batch.concept))[POOLINGS[pooling]]
    return TokenRows(features, concepts, np.unique(rows.sequences), rows.batch_size)


def assign_folds(documents: Int[np.ndarray, "n"], folds: int) -> Int[np.ndarray, "n"]:
    """Each document's fold. Each run of `folds` documents is shuffled, since labels may cycle."""
    rounds, places = np.divmod(documents, folds)
    orders = {own: np.random.default_rng(own).permutation(folds) for own in set(rounds.tolist())}
    return np.array([orders[own][at] for own, at in zip(rounds, places, strict=True)], int)


def _describe(folds: Sequence[RunningMoments]) -> TCR:
    """With one fold, the probes are scored on the rows that they were fitted on."""
    labelled = {name: [fold.of(name) for fold in folds] for name in folds[0].layout.names}
    for name, parts in labelled.items():
        require_labels(name, merged(parts))
        if sum(part is not None for part in parts) == 1 < len(folds):
            raise ValueError(
                f"Too few documents have labels of {name!r} to hold any out. Label more documents."
            )
    penalties = (LEAST_PENALTY, *PENALTIES) if len(folds) > 1 else (LEAST_PENALTY,)
    all_rows = [fold.all_rows() for fold in folds]
    return to_jax(hosted(describe_folds)(list(labelled.values()), all_rows, penalties=penalties))


def trace_summary(traced: Trace) -> dict[str, Any]:
    """As plain values. `merges_into`, `scores` and `saddles` have a row for each site."""
    names, sites, scores = traced.names, traced.sites, traced.scores
    found = [own.persistence for own in traced.tcrs]
    headlines = []
    for (name, born), own in zip(traced.born.items(), scores.T, strict=True):
        peak = f"peaks at {sites[own.argmax()]} with R² {own.max():.2f}"
        story = f"is born at {born}, {peak}, and ends at {own[-1]:.2f}"
        headlines.append(f"{name} {story if born else 'cannot be read linearly at any site'}.")
    rows = "held-out documents" if traced.held_out else "the fitting tokens"
    title = f"R² on {rows}, of {traced.tokens:,} tokens in {traced.documents:,} documents"
    pooled = POOLINGS[traced.pooling]
    return plain(
        {
            "title": f"{title}, from the {pooled} alone" if pooled else title,
            "pooling": traced.pooling,
            "concepts": names,
            "sites": sites,
            "scores": scores,
            "saddles": [own.diagram[:, 0] for own in found],
            "merges_into": [
                [None if elder < 0 else names[elder] for elder in own.elders.tolist()]
                for own in found
            ],
            "interactions": [own.interactions for own in traced.tcrs],
            "born": traced.born,
            "tokens": traced.tokens,
            "documents": traced.documents,
            "headlines": headlines,
        }
    )


def trace_table(summary: dict[str, Any]) -> Grid:
    def cell(score: float, elder: str | None, saddle: float) -> str:
        merges = elder is not None and saddle >= LEAST_R2
        return f"{score:.3f}" + (f", into {elder} at {saddle:.3f}" if merges else "")

    columns = (summary[name] for name in ("sites", "scores", "merges_into", "saddles"))
    rows = [[site, *map(cell, *own)] for site, *own in zip(*columns, strict=True)]
    return Grid(["Site", *summary["concepts"]], rows)
