"""Texts and their labels, as the batches that `trace`, `scrub` and `steer` take."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from tcrjax.core import PADDING, Labels, check_aligned, check_count, encode
from tcrjax.frames import is_frame

NO_LABEL = float("nan"), PADDING


class TextBatches:
    """Batches for a Hugging Face model, which are tokenised as they are asked for.

    Args:
        tokenizer: the model's own.
        texts: strings; lists of words, which are joined by spaces; or lists of chat messages,
            which the tokenizer's template renders. A rendered chat gains no special tokens.
        concept: a label for each text, or a list with one for each word, which all its pieces
            take; or a mapping of several such concepts. `None`, NaN and -100 are no label.
            Ordinary text for `steer` needs no concept.
        source: each text's document, for held-out scores. By default each text is its own,
            together with its copies.
        targets: for a model with an encoder and a decoder, the text that each should give.
        batch_size: texts at a time. Texts of similar length share a batch.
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
        concept: Any = None,
        source: Any = None,
        *,
        targets: Sequence[str] | None = None,
        batch_size: int = 16,
        max_tokens: int = 128,
    ) -> None:
        concept = {} if concept is None else concept
        if is_frame(concept):
            concept = {name: concept[name] for name in concept.columns}
        check_aligned(texts=texts, concept=concept, source=source, targets=targets)
        self.tokenizer, self.texts = tokenizer, list(texts)
        self.batch_size = check_count(batch_size, "batch_size")
        self.max_tokens = check_count(max_tokens, "max_tokens", 2)
        self.rows = np.arange(len(self.texts))
        self.targets = None if targets is None else self._for_each(list(targets), "targets")
        for name, own in {"texts": self.texts, "targets": self.targets or []}.items():
            for row, text in enumerate(own):
                if not _has_text(text):
                    raise ValueError(
                        f"`{name}` has no text in row {row}. Fill in or drop that row."
                    )
        if source is None:
            first: dict[str, int] = {}
            source = [first.setdefault(_joined(own), row) for row, own in enumerate(self.texts)]
        self.source = self._for_each(np.asarray(source), "source")
        counts = [len(text) if _is_list(text) and not is_chat(text) else 0 for text in self.texts]
        self.starts = np.cumsum([0, *counts])
        self.by_word: set[str] = set()
        named = concept if isinstance(concept, Mapping) else {"concept": concept}
        self.concepts = {name: self._encoded(name, own) for name, own in named.items()}

    def _for_each(self, values: Any, name: str) -> Any:
        if len(values) != len(self.texts):
            raise ValueError(
                f"`{name}` has {len(values)} entries for {len(self.texts)} texts. Give one each."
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
        order = self.rows[np.argsort([len(_joined(self.texts[r])) for r in self.rows], stable=True)]
        # In a fixed random order, so that the first batches are a fair sample.
        for index in np.random.default_rng(0).permutation(len(self)):
            yield self._batch(order[index * self.batch_size :][: self.batch_size])

    def token_counts(self) -> np.ndarray:
        """How many tokens each text has before it is cut."""
        each = self._tokenised(self.rows, verbose=False)
        return np.fromiter((len(own["input_ids"]) for own in each), int)

    def _tokenised(self, rows: np.ndarray, **options: Any) -> Iterator[Any]:
        markers = _start_markers(self.tokenizer)
        for text in (self.texts[row] for row in rows):
            if not is_chat(text):
                special = not _joined(text).startswith(markers)
                yield self.tokenizer(_joined(text), add_special_tokens=special, **options)
                continue
            if not self.tokenizer.chat_template:
                raise ValueError(
                    "The texts are chat messages, but the tokenizer has no chat template. Use a "
                    "chat model, or give each conversation as one string."
                )
            text = self.tokenizer.apply_chat_template(list(text), tokenize=False)
            yield self.tokenizer(text, add_special_tokens=False, **options)

    def _batch(self, rows: np.ndarray) -> tuple[dict[str, Any], dict[str, Labels], np.ndarray]:
        import torch

        cut = {"truncation": True, "max_length": self.max_tokens}
        offsets = {"return_offsets_mapping": True} if self.by_word else {}
        each = list(self._tokenised(rows, **cut, **offsets))
        encoded = {name: [own[name] for own in each] for name in each[0]}
        if self.targets is not None:
            targets = [_joined(self.targets[row]) for row in rows]
            encoded["labels"] = self.tokenizer(text_target=targets, **cut)["input_ids"]
        spans = encoded.pop("offset_mapping", None)
        if self.by_word and spans is None:
            raise ValueError(
                "Labels for words need each token's place in the text, which only a fast tokenizer "
                "gives. Load one with `use_fast=True`, or give one label for each text."
            )
        # On the right, whatever the tokenizer prefers, since not every model moves its positions.
        filler = {"input_ids": self.tokenizer.pad_token_id or 0, "labels": PADDING}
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


def is_chat(text: Any) -> bool:
    return _is_list(text) and any(isinstance(own, Mapping) for own in text)


def _has_text(text: Any) -> bool:
    if is_chat(text):
        return all(isinstance(own, Mapping) and "role" in own for own in text)
    words = text if _is_list(text) else [text]
    return all(isinstance(word, str) for word in words) and bool("".join(words).strip())


def _joined(text: Any) -> str:
    return " ".join(map(str, text)) if _is_list(text) else text


def _start_markers(tokenizer: Any) -> tuple[str, ...]:
    """How a text starts if it has its special tokens already, as a rendered chat has."""
    found = [tokenizer.bos_token, tokenizer.cls_token]
    for role in ("user", "system") if tokenizer.chat_template else ():
        with contextlib.suppress(jinja2.TemplateError):  # not every template has both roles
            chat = tokenizer.apply_chat_template([{"role": role, "content": "§"}], tokenize=False)
            found.append(chat.partition("§")[0].partition("\n")[0])
    return tuple(filter(None, found))


def _padded(rows: Sequence[Sequence[int]], filler: int) -> np.ndarray:
    longest = max(map(len, rows))
    return np.array([[*row, *[filler] * (longest - len(row))] for row in rows], np.int64)


def _at(labels: Labels, words: Any) -> Labels:
    own = labels[words]
    return Labels(own.values, (words >= 0) & own.known, own.classes)
