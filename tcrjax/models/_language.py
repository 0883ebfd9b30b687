"""Run a language model of any framework with a vector added at each site.

A framework gives only values and gradients. All else is NumPy, so that twins get the same edit.
"""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import softmax

from ._batches import Batch, as_batch, on_host, tokens_at

PIECE_TOKENS = 96  # for each step of training. Every token has a logit for each word.
MOST_TOKENS = 2**16  # of ordinary text that are read
SAMPLED_TOKENS, MOST_SAMPLED_BATCHES = 32, 64
Vectors = Float[np.ndarray, "sites d"]
Logits = Float[np.ndarray, "sequences tokens words"]


class LanguageModel(abc.ABC):
    """A model that predicts each next token. `vectors` may be 0, for no edit.

    Attributes:
        sites, layers: where vectors are added, and which block's output each is, or else -1.
        has_encoder: whether the sites are in a decoder that reads an encoder.
        architecture: its name in transformers, if it has one.
        ends: the tokens that end a text.
    """

    sites: tuple[str, ...]
    layers: tuple[int, ...]
    has_encoder: bool
    architecture = ""
    ends: Sequence[int] = ()

    @abc.abstractmethod
    def prepared(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """With the mask and the labels of the tokens that are predicted."""

    @abc.abstractmethod
    def token_input(self, inputs: Any) -> Any:
        """The array among the inputs that holds those tokens, or `None`."""

    @abc.abstractmethod
    def values(self, vectors: Any, inputs: Any, biases: Mapping[str, Any]) -> list[Any]:
        """What leaves each site, if these amounts are also added to these biases."""

    @abc.abstractmethod
    def biases(self, site: str, width: int) -> list[str]:
        """The names of the biases of this width inside a site's module."""

    @abc.abstractmethod
    def logits(self, vectors: Any, inputs: Any) -> Logits: ...

    @abc.abstractmethod
    def linearised(self, vectors: Vectors, inputs: Any) -> tuple[Logits, Callable[..., Vectors]]:
        """The logits, and the function from a gradient for them to that for the vectors."""

    def tokens(self, batch: Batch) -> tuple[Int[np.ndarray, "b t"], Bool[np.ndarray, "b t"]]:
        """The ids, and which of them are not padding."""
        given = self.token_input(batch.inputs)
        ids = np.asarray(() if given is None else on_host(given))
        if ids.ndim != 2 or ids.dtype.kind not in "iu":
            raise ValueError(
                "Steering needs token ids of shape (sequences, tokens). Pass them as `input_ids`, "
                "and a decoder's as `labels` or `decoder_input_ids`. `TextBatches` makes them."
            )
        return ids, np.ones(ids.shape, bool) if batch.mask is None else np.asarray(batch.mask)

    def later_tokens(self, batch: Batch) -> Bool[np.ndarray, "b t"]:
        """All but each text's first token, which nothing predicts and whose values are massive."""
        mask = self.tokens(batch)[1]
        return mask & (mask.cumsum(1) > 1)

    def states(self, vectors: Any, batch: Batch) -> Float[np.ndarray, "sites n d"]:
        """At the `later_tokens`."""
        used, found = self.later_tokens(batch), self.values(vectors, batch.inputs, {})
        if len({own.shape[-1] for own in found}) > 1:
            raise ValueError("The sites differ in width. Name the outputs of blocks with `sites=`.")
        pairs = zip(self.sites, found, strict=True)
        shaped = (tokens_at(site, np.asarray(on_host(own)), used)[0] for site, own in pairs)
        return _finite(np.stack([own[used] for own in shaped]).astype(np.float32))

    def log_probabilities(self, vectors: Any, batch: Batch) -> Float[np.ndarray, "n words"]:
        """Of the token that follows each one that is not padding."""
        return self.normalised(self.logits(vectors, batch.inputs), batch)

    def normalised(self, logits: Logits, batch: Batch) -> Float[np.ndarray, "n words"]:
        ids, mask = self.tokens(batch)
        if logits.shape[:-1] != ids.shape or logits.shape[-1] <= ids[mask].max(initial=0):
            raise ValueError(
                f"The model gives shape {logits.shape} for tokens of shape {ids.shape}. Steering "
                "needs a language model that returns the logits of each next token."
            )
        rows = np.maximum(logits[mask], -1e30)  # a model may rule a word out
        rows -= _finite(rows.max(-1, keepdims=True))
        rows -= np.log(np.exp(rows).sum(-1, keepdims=True))
        return rows

    def divergences(self, edits: Sequence[Vectors], pieces: Sequence[Batch]) -> np.ndarray:
        """For each edit, KL(unedited ‖ edited) as a mean over tokens."""
        sums, count = np.zeros(len(edits)), 0
        for piece in pieces:
            base = self.log_probabilities(0, piece)
            weights, count = np.exp(base), count + len(base)
            for index, own in enumerate(edits):
                sums[index] += (weights * (base - self.log_probabilities(own, piece))).sum()
        return sums.clip(0) / count

    def generated(
        self, vectors: Any, batch: Batch, openings: list[Any], count: int, top: int, seed: int
    ) -> tuple[Batch, Int[np.ndarray, "b count"]]:
        """Openings in place of the batch's texts, each continued by sampling; and the new tokens.

        This keeps the batch's shape, and runs the whole model for each token.
        """
        old, starts = self.token_input(batch.inputs), np.array([len(own) for own in openings])
        ids, rows = np.zeros(old.shape, np.int32), np.arange(len(starts))
        count, places = min(count, old.shape[1] - starts.max()), np.arange(old.shape[1])
        ids[places < starts[:, None]] = np.concatenate(openings)
        mask, random = places < starts[:, None] + count, np.random.default_rng(seed)

        def filled() -> Any:
            inputs = jax.tree.map(lambda own: ids.astype(int) if own is old else own, batch.inputs)
            name = "decoder_attention_mask" if self.has_encoder else "attention_mask"
            masked = isinstance(inputs, dict) and name in inputs
            return inputs | {name: mask.astype(int)} if masked else inputs

        for step in range(count):
            logits = self.logits(vectors, filled())[rows, starts + step - 1]
            least = np.sort(logits)[:, -min(top, logits.shape[1])][:, None]
            shares = softmax(np.where(logits >= least, logits, -np.inf).astype(float), -1)
            ids[rows, starts + step] = random.multinomial(1, shares).argmax(-1)
        new = np.take_along_axis(ids, starts[:, None] + np.arange(count), 1)
        return next(self.prepared([Batch(filled(), {}, None, mask)]))._replace(mask=mask), new

    def continued(
        self, vectors: Any, batch: Batch, start: int | None, count: int, top: int, seed: int
    ) -> tuple[Batch, list[Any], Int[np.ndarray, "b count"]]:
        """`generated` from each text's first `start` tokens, with those openings in between."""
        openings = [ids[mask][:start] for ids, mask in zip(*self.tokens(batch), strict=True)]
        whole, new = self.generated(vectors, batch, openings, count, top, seed)
        return whole, openings, new

    def ordinary(self, plain: Iterable[Any], name: str = "plain") -> Iterator[Batch]:
        """Prepared batches from inputs without labels. Those of `TextBatches` will do too."""

        def each() -> Iterator[Batch]:
            for own in [plain] if isinstance(plain, Mapping) or hasattr(plain, "shape") else plain:
                if isinstance(own, str):
                    raise ValueError(f"`{name}` holds text. Pass `TextBatches(tokenizer, texts)`.")
                labelled = isinstance(own, tuple | list) and isinstance(own[0], Mapping)
                yield as_batch(own[0] if labelled else own, {})  # type: ignore[index]

        return self.prepared(each())

    def own_samples(
        self, batches: Sequence[Batch], start: int | None, tokens: int, seed: int
    ) -> Iterator[Batch]:
        """About so many tokens that the unedited model writes, after these texts' openings."""
        some = itertools.cycle([rows_of(self, own, slice(32)) for own in batches])
        for index, batch in enumerate(itertools.islice(some, MOST_SAMPLED_BATCHES)):
            whole, *_ = self.continued(0, batch, start, SAMPLED_TOKENS, 2**31, seed + index)
            yield whole
            if (tokens := tokens - whole.mask.sum()) <= 0:
                break

    def pieces(self, batches: Iterable[Batch], seed: int) -> list[Batch]:
        """A few whole texts each, in random order."""
        found, count, size = [], 0, 0
        for batch in batches:
            lengths = self.tokens(batch)[1].sum(1)
            # One size serves all batches, since JAX compiles for each shape.
            size = size or max(
                1, min(round(PIECE_TOKENS / max(lengths.mean(), 1)), len(lengths) // 2)
            )
            starts = (
                at for at in range(0, len(lengths), size) if lengths[at : at + size].max() > 1
            )
            found += [rows_of(self, batch, slice(at, at + size)) for at in starts]
            if (count := count + lengths.sum()) >= MOST_TOKENS:
                break
        if len(found) < 2:
            raise ValueError("`plain` has fewer than two texts. Give a few thousand tokens.")
        return [found[index] for index in np.random.default_rng(seed).permutation(len(found))]

    def count_holding(self, pieces: Sequence[Batch], tokens: int) -> int:
        """How many of the first pieces it takes to have so many tokens."""
        counts = np.cumsum([self.tokens(own)[1].sum() for own in pieces])
        return int(counts.searchsorted(tokens)) + 1


def rows_of(model: LanguageModel, batch: Batch, rows: slice) -> Batch:
    """Some of a batch's texts, without labels."""
    _, mask = model.tokens(batch)

    def cut(own: Any) -> Any:
        return own[rows] if np.shape(own)[:1] == mask.shape[:1] else own

    return Batch(jax.tree.map(cut, batch.inputs), {}, None, mask[rows])


def _finite(values: Any) -> Any:
    if not np.isfinite(values).all():
        raise ValueError(
            "The model gives NaN or infinity. Check its inputs, and use float32 or bfloat16 in "
            "place of float16."
        )
    return values
