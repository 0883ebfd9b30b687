"""From a table of texts to a model and its batches."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcrjax.core import Progress, source_codes
from tcrjax.data import Table, listed, word_labels, word_lists
from tcrjax.datasets import TEST, TRAIN, VAL, draw_split
from tcrjax.models import TextBatches, TextModel, is_chat
from tcrjax.pretrained import token_limit

from ._columns import _label_note, _split, find_concepts

USUAL_TOKENS, CHUNK_ROWS = 256, 2048


@dataclasses.dataclass(frozen=True)
class Texts:
    """A table, its columns as the user named them, and how the model is to read it."""

    table: Table
    model: str
    text: str
    concepts: Sequence[str]
    source: str | None = None
    skip_missing: bool = False
    sites: Sequence[str] | None = None
    max_texts: int | None = None
    max_tokens: int | None = None
    batch_size: int = 16
    seed: int = 0
    target: str | None = None


class Corpus(NamedTuple):
    batches: TextBatches
    notes: list[str]


def read_corpus(given: Texts) -> Corpus:
    """All texts with their labels, checked before any model is loaded."""
    table, column = given.table, given.table.require(given.text, "--text")
    if not (count := table.count(column)):
        raise ValueError(f"{table.origin} has no rows.")
    texts: Any = word_lists(table, column)
    if texts is None:
        texts = _all_texts(table, column)
    wanted = find_concepts(table, given.concepts) if given.concepts else {}
    concepts: dict[str, Any] = {}
    for name, label in sorted(wanted.items()):
        if (lists := word_lists(table, name)) is None:
            concepts[name] = table.labels(name, count, label.kind, given.skip_missing)
            continue
        if any(map(is_chat, texts)):
            raise ValueError(f"{column!r} holds chats, so give {name!r} one label for each.")
        texts = [text.split() if isinstance(text, str) else text for text in texts]
        for row, (words, labels) in enumerate(zip(texts, lists, strict=False)):
            if len(words) != len(labels):
                raise ValueError(
                    f"{table.origin}: {table.stored.place(row)} has {len(words)} words in "
                    f"{column!r}, but {len(labels)} labels in {name!r}. Give --text a column with "
                    f"a list of words, one for each label. The columns are {listed(table.file_of)}."
                )
        concepts[name] = word_labels(table, name, lists, label.kind)
    source = given.source and table.require(given.source, "--source")
    sources = source_codes(table.keys(source, count)[0], (count,)) if source else None
    targets = _all_texts(table, table.require(given.target, "--target")) if given.target else None
    batches = TextBatches(
        None, texts, concepts, sources, targets=targets, batch_size=given.batch_size
    )
    notes = [_label_note(wanted[name], own) for name, own in batches.concepts.items()]
    unit = f"value of {source!r}" if source else "different text"
    return Corpus(batches, [*notes, f"Each {unit} is a document, and is held out whole."])


def _all_texts(table: Table, column: str) -> list[str]:
    return [text for part, _ in table.texts(column, CHUNK_ROWS) for text in part]


def split_rows(given: Texts, corpus: Corpus, name: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Which texts fit and which test."""
    table, sources = given.table, corpus.batches.source
    if name := table.require(name, "--split") if name else table.find("split"):
        codes = _split(table, table.keys(name, len(sources))[0], name)
        corpus.notes.append(f"The split is read from {name!r}.")
    else:
        units = np.unique(sources, return_inverse=True)[1]
        codes = draw_split([], len(sources), given.seed, units, (0.8, 0, 0.2))
        corpus.notes.append(f"No split was given: drew an 80/20 one with seed {given.seed}.")
    train, test = codes == TRAIN, codes == (TEST if TEST in codes else VAL)
    if not (train.any() and test.any()):
        raise ValueError(
            f"{table.origin} has no {'test' if train.any() else 'train'} rows. Mark some as such "
            "in the split, or add documents."
        )
    if shared := np.intersect1d(sources[train], sources[test]).size:
        corpus.notes.append(f"{shared} documents have texts both in and out of train.")
    return train, test


def load_model(given: Texts, corpus: Corpus, progress: Progress) -> TextModel:
    """The model, whose tokenizer the corpus then uses."""
    progress(f"loading {given.model}", 0, 1)
    model = TextModel(given.model)
    longest = token_limit(given.model, given.max_tokens, USUAL_TOKENS, model.most_tokens)
    if model.network.config.is_encoder_decoder != bool(given.target):
        raise ValueError(
            f"{given.model} is not an encoder-decoder model. Drop --target."
            if given.target
            else f"{given.model} has an encoder and a decoder. Name the column of the texts that "
            "it should give with --target."
        )
    if given.target and corpus.batches.by_word:
        raise ValueError("The words of --target have no labels. Give each row one label.")
    corpus.batches.tokenizer, corpus.batches.max_tokens = model.tokenizer, longest
    return model


def at_most(
    corpus: Corpus, rows: np.ndarray, most: int | None, seed: int, purpose: str
) -> TextBatches:
    """A seeded sample of some texts, which the notes then describe."""
    places = np.flatnonzero(rows)
    some = corpus.batches[np.sort(np.random.default_rng(seed).permutation(places)[:most])]
    counts, longest = some.token_counts(), some.max_tokens
    of = f" of {len(places):,}" if len(counts) < len(places) else ""
    cut = f", after {cuts:,} were cut to {longest}" if (cuts := (counts > longest).sum()) else ""
    tokens = np.minimum(counts, longest).sum()
    corpus.notes.append(f"{purpose} {len(counts):,}{of} texts, with {tokens:,} tokens{cut}.")
    return some
