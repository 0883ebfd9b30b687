"""Texts and their labels, as the batches that `trace`, `scrub` and `effects` take."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tcrjax.core import Labels, check_aligned, check_count, encode, is_frame

NO_LABEL = float("nan"), -100


class TextBatches:
    """Batches for a Hugging Face model, which are tokenised as they are asked for.

    Args:
        tokenizer: the model's own.
        texts: strings, or lists of words, which are joined by spaces.
        concept: a label for each text, or a list with one for each word, which all its pieces
            take; or a mapping of several such concepts. `None`, NaN and -100 are no label.
        source: each text's document, for held-out scores. By default each text is its own,
            together with its copies.
        batch_size: texts at a time. Those of like length go together.
        max_tokens: longer texts are cut.

    Index it like an array to take some of the texts, with the classes of all.

    >>> batches = tcr.models.TextBatches(None, [["Dogs", "bark"], ["Run"]], [["N", "V"], ["V"]])
    >>> batches.concepts["concept"].classes, len(batches[:1].rows)
    (('N', 'V'), 1)
    """

    def __init__(
        self,
        tokenizer: Any,
        texts: Sequence[Any],
        concept: Any,
        source: Any = None,
        *,
        batch_size: int = 16,
        max_tokens: int = 128,
    ) -> None:
        if is_frame(concept):
            concept = {name: concept[name] for name in concept.columns}
        check_aligned(texts=texts, concept=concept, source=source)
        self.tokenizer, self.texts = tokenizer, list(texts)
        self.batch_size = check_count(batch_size, "batch_size")
        self.max_tokens = check_count(max_tokens, "max_tokens", 2)
        self.rows = np.arange(len(self.texts))
        for row, text in enumerate(self.texts):
            words = text if _is_list(text) else [text]
            if not all(isinstance(word, str) for word in words) or not "".join(words).strip():
                raise ValueError(f"`texts` has no text in row {row}. Mend or drop that row.")
        if source is None:
            first: dict[str, int] = {}
            source = [first.setdefault(self._text(row), row) for row in range(len(self.texts))]
        self.source = self._for_each(np.asarray(source), "source")
        counts = [len(text) if _is_list(text) else 0 for text in self.texts]
        self.starts = np.cumsum([0, *counts])
        self.by_word: set[str] = set()
        named = concept if isinstance(concept, Mapping) else {"concept": concept}
        self.concepts = {name: self._encoded(name, own) for name, own in named.items()}

    def _for_each(self, values: Any, name: str) -> Any:
        if len(values) != len(self.texts):
            raise ValueError(
                f"`{name}` has {len(values)} entries for {len(self.texts)} texts. Give each one."
            )
        return values

    def _encoded(self, name: str, values: Any) -> Labels:
        """A label for each text, or for each word of all texts in a row."""
        if isinstance(values, Labels):
            self._for_each(values.values, name)
            return values
        values = list(self._for_each(values, name))
        if any(map(_is_list, values)):
            self.by_word.add(name)
            for row, (own, count) in enumerate(zip(values, np.diff(self.starts), strict=True)):
                if not _is_list(own) or len(own) != count:
                    raise ValueError(
                        f"Row {row} has {len(own) if _is_list(own) else 'no list of'} labels of "
                        f"{name!r}, for {count or 'no list of'} words. Give the text as a list of "
                        "words, with a label for each."
                    )
            values = [label for own in values for label in own]
        return encode(values, name, ignore=NO_LABEL)

    def __getitem__(self, rows: Any) -> "TextBatches":
        some = copy.copy(self)
        some.rows = np.atleast_1d(self.rows[rows if isinstance(rows, slice) else np.asarray(rows)])
        return some

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[dict[str, Any], dict[str, Labels], np.ndarray]]:
        order = self.rows[np.argsort([len(self._text(row)) for row in self.rows], kind="stable")]
        # In a fixed random order, so that the first batches are a fair sample.
        for index in np.random.default_rng(0).permutation(len(self)):
            yield self._batch(order[index * self.batch_size :][: self.batch_size])

    def token_counts(self) -> np.ndarray:
        """How many tokens each text has before it is cut."""
        each = (self.tokenizer(self._text(row), verbose=False)["input_ids"] for row in self.rows)
        return np.fromiter(map(len, each), int)

    def _text(self, row: Any) -> str:
        return " ".join(text) if _is_list(text := self.texts[row]) else text

    def _batch(self, rows: np.ndarray) -> tuple[dict[str, Any], dict[str, Labels], np.ndarray]:
        import torch

        options = {"truncation": True, "max_length": self.max_tokens}
        if self.by_word:
            options["return_offsets_mapping"] = True
        encoded = dict(self.tokenizer([self._text(row) for row in rows], **options))
        spans = encoded.pop("offset_mapping", None)
        if self.by_word and spans is None:
            raise ValueError("Labels for words need a fast tokenizer, which gives their offsets.")
        # On the right, whatever the tokenizer prefers, since not every model moves its positions.
        filler = {"input_ids": self.tokenizer.pad_token_id or 0}
        inputs = {n: torch.tensor(_padded(own, filler.get(n, 0))) for n, own in encoded.items()}
        words = spans and _padded(list(map(self._words_of, rows, spans)), -1)
        concepts = {
            name: _at(own, words) if name in self.by_word else own[rows]
            for name, own in self.concepts.items()
        }
        return inputs, concepts, self.source[rows]

    def _words_of(self, row: int, spans: Sequence[tuple[int, int]]) -> list[int]:
        """For each token its word among those of all texts, or -1 if it is a special one."""
        starts, ends = np.array(spans, int).reshape(-1, 2).T
        word_ends = np.cumsum([len(word) + 1 for word in self.texts[row]]) - 1
        # The space before a word belongs to it.
        return np.where(ends > starts, self.starts[row] + word_ends.searchsorted(ends), -1).tolist()


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _padded(rows: Sequence[Sequence[int]], filler: int) -> np.ndarray:
    longest = max(map(len, rows))
    return np.array([[*row, *[filler] * (longest - len(row))] for row in rows], np.int64)


def _at(labels: Labels, words: Any) -> Labels:
    own = labels[words]
    return Labels(own.values, (words >= 0) & own.known, own.classes)
