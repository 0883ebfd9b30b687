"""A batch of inputs and labels, a site of a model, and the rows that a batch gives at a site."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from tcrjax.core import Concepts, as_array, as_concepts

# Saved scrubbers hold these two obstacles, so their words must not change.
STATES, POOLED = "it is the model's output", "it is the model's pooled output"


class Site(NamedTuple):
    """A place in a model that is read or edited.

    Attributes:
        place: where its values are read.
        obstacle: why an edit here cannot be folded into its readers; empty if it can.
        readers: the linear layers that take its values, or weights as "path.name[axis]".
        inputs: the places nearest to its readers that still have a row for each token.
        has_biases: whether every reader has a bias, which folding an offset needs.
    """

    name: str
    place: str
    obstacle: str
    readers: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    has_biases: bool = False

    @property
    def takes_offset(self) -> bool:
        """False if only an offset would keep the edit from folding, and at the model's output."""
        if self.obstacle == STATES:  # normalising would turn an offset into each row's length
            return False
        return bool(self.obstacle) or self.has_biases


class Batch(NamedTuple):
    """`source` names each sequence's document. Without it, each sequence is its own."""

    inputs: Any
    concept: Mapping[str, Any]
    source: Any = None
    mask: Any = None  # true for the tokens that are not padding


Activations = tuple[Batch, Any]  # a site's values, and the batch with that site's mask and labels


class TokenRows(NamedTuple):
    """The tokens of a batch that are not padding, and the sequence of each."""

    features: Float[np.ndarray, "n d"]
    concepts: Concepts
    sequences: Int[np.ndarray, "n"]
    batch_size: int


def is_torch(model: Any) -> bool:
    return hasattr(model, "register_forward_hook")


def on_host(value: Any) -> Any:
    return as_array(value.cpu()) if hasattr(value, "detach") else value


def take(concepts: Concepts, rows: Any) -> Concepts:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], concepts)


def for_tokens(labels: Any) -> bool:
    """Whether each token has a label of its own, and not only each sequence."""
    return len(np.shape(labels)) > 1


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A mapping holds keyword arguments and a tuple positional ones. Anything else is one."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return inputs if isinstance(inputs, tuple) else (inputs,), {}


def as_batch(inputs: Any, concept: Any, source: Any = None) -> Batch:
    named = concept if isinstance(concept, Mapping) else {"concept": concept}
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
    mask = None if mask is None else as_array(on_host(mask)) != 0
    return Batch(inputs, {name: on_host(own) for name, own in named.items()}, on_host(source), mask)


def each_batch(batches: Iterable[Any], name: str = "batches") -> Iterator[Batch]:
    empty = True
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise ValueError(
                f"`{name}` must yield (inputs, concept) or (inputs, concept, source), but gave "
                f"a {type(batch).__name__}. For one batch, pass `[(inputs, concept)]`."
            )
        empty = False
        yield as_batch(*batch)
    if empty:
        raise ValueError(f"`{name}` is empty. If it is an iterator that was used, pass a list.")


def tokens_at(site: str, values: Any, mask: Any) -> tuple[Any, Any]:
    """A site's values as (sequences, width) or (sequences, tokens, width), and those in use."""
    if mask is not None and values.shape[:-1] == (mask.size,) and mask.size != len(mask):
        values = values.reshape(*mask.shape, -1)  # some models flatten their tokens
    if values.ndim not in (2, 3):
        raise ValueError(
            f"The site {site!r} has shape {values.shape}, and not (sequences, tokens, width) or "
            "(sequences, width). Name another module, such as the one that pools."
        )
    if mask is None or values.ndim == 2:
        return values, np.ones(values.shape[:-1], bool)
    if mask.shape != values.shape[:-1]:
        raise ValueError(
            f"The site {site!r} has shape {values.shape}, but `attention_mask` has {mask.shape}, "
            "so its padding is unknown. Name sites that have a row for each input token."
        )
    return values, mask


def rows_at(site: str, batch: Batch, values: Any) -> TokenRows:
    values, used = tokens_at(site, np.asarray(on_host(values)), batch.mask)
    used = np.asarray(used)
    try:
        concepts = as_concepts(batch.concept, used.shape, "concept", used, batch=True)
    except ValueError as error:
        raise ValueError(f"At the site {site!r}, {error}") from error
    features = values[used].astype(np.promote_types(values.dtype, np.float32))
    if not np.isfinite(features).all():
        raise ValueError(
            f"The model gives NaN or infinity at {site!r}. Check its inputs, and use float32 or "
            "bfloat16 in place of float16."
        )
    return TokenRows(features, take(concepts, used.ravel()), np.nonzero(used)[0], len(used))


class Documents:
    """Numbers the sources of a stream of batches, in the order in which they first come."""

    def __init__(self) -> None:
        self.named: dict[Any, int] = {}
        self.count = 0

    def of(self, batch: Batch, sequences: int) -> Int[np.ndarray, "sequences"]:
        if batch.source is None:
            self.count += sequences
            return np.arange(self.count - sequences, self.count)
        names = np.asarray(as_array(batch.source))
        if names.shape != (sequences,):
            raise ValueError(
                f"`source` has shape {names.shape}, but the batch has {sequences} sequences. Give "
                "each sequence its document."
            )
        codes = [self.named.setdefault(name, len(self.named)) for name in names.tolist()]
        self.count = max(self.count, len(self.named))
        return np.array(codes)
