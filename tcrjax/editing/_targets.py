"""What an edit should achieve, as costs on a TCR that add and scale."""

import abc
import numbers
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tcrjax.concepts import TCR
from tcrjax.core import as_scalar, as_setting, compiled, safe_power
from tcrjax.topology import transport_cost

Name = int | str
Names = Name | Iterable[Name]


class Target(eqx.Module):
    """The base of targets: define `cost`. Targets combine as `a + 3 * b`.

    >>> class AtMost(tcr.Target):
    ...     limit: float
    ...     def cost(self, described, reference, q):
    ...         return (jax.nn.relu(described.scores - self.limit) ** q).sum()
    >>> float(tcr.loss(tcr.describe(features, concept), 2 * AtMost(1.0)))
    0.0
    """

    __array_ufunc__ = None  # so that NumPy leaves `np.float32(2) * target` to us

    @abc.abstractmethod
    def cost(self, described: TCR, reference: TCR | None, q: float) -> Float[Array, ""]:
        """How far `described` is from the target, to the power `q`."""

    def __add__(self, other: Any) -> "Target":
        if isinstance(other, Target):
            return _Sum(self, other)
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, weight: Any) -> "Target":
        return _Scaled(self, as_scalar(weight, "weight"))

    __radd__ = __add__
    __rmul__ = __mul__


def loss(
    described: TCR, target: Target, reference: TCR | None = None, q: float = 2
) -> Float[Array, ""]:
    """The cost W_q^q of `described` against `target`. Differentiate it through `describe`.

    Args:
        described: the TCR to be moved.
        target: what it should become.
        reference: the TCR whose scores `preserve` keeps. It receives no gradient.
        q: the order, a plain number of at least 1.

    >>> def objective(features):
    ...     return tcr.loss(tcr.describe(features, concept), tcr.erase(0))
    >>> jax.grad(objective)(features).shape
    (200, 4)
    """
    if not isinstance(described, TCR) or described.scores.ndim != 1:
        raise ValueError("`loss` takes one result of `describe`. Use `jax.vmap` for a batch.")
    if not isinstance(target, Target):
        raise ValueError(f"`target` must be a target such as `tcr.erase(0)`, but is {target!r}.")
    if not isinstance(q, numbers.Real) or not 1 <= q < np.inf:
        raise ValueError(f"`q` must be a plain, finite number of at least 1, but is {q}.")
    if reference is not None:
        described.check_comparable(reference, "reference")
    return _loss(described, target, reference, q)


@compiled
def _loss(described: TCR, target: Target, reference: TCR | None, q: float) -> Float[Array, ""]:
    return target.cost(described, jax.lax.stop_gradient(reference), q)


def erase(*concepts: Names, signature_weight: Any = None) -> Target:
    """Lower the concepts' scores to 0; with `signature_weight`, their signatures too.

    >>> described = tcr.describe(features, concept)
    >>> bool(tcr.loss(described, tcr.erase(0), q=1) == described.scores[0])
    True
    """
    return _Scores(_names(concepts, "erase"), np.float32(0), _signature_weight(signature_weight))


def set_score(concept: Names, value: Any) -> Target:
    """Move a concept's score, or the scores of several, to `value`.

    >>> described = tcr.describe(features, concept)
    >>> float(tcr.loss(described, tcr.set_score(0, described.scores[0])))
    0.0
    """
    return _Scores(_names([concept], "set_score"), as_scalar(value, "value"), None)


def preserve(*concepts: Names, signature_weight: Any = None) -> Target:
    """Keep the concepts' scores in the reference; with `signature_weight`, their signatures too.

    >>> described = tcr.describe(features, concept)
    >>> float(tcr.loss(described, tcr.preserve(0), reference=described))
    0.0
    """
    return _Scores(_names(concepts, "preserve"), None, _signature_weight(signature_weight))


def disentangle(first: Names, second: Names) -> Target:
    """Lower to 0 every saddle at which a component holding one of `first` meets one of `second`.

    The saddles are chosen again from each TCR. Add `preserve` to keep the scores.

    >>> described = tcr.describe(features, {"concept": concept, "task": task})
    >>> bool(tcr.loss(described, tcr.disentangle(0, 1), q=1) == described.saddles[0, 1])
    True
    """
    return _Merges(_names([first], "disentangle"), _names([second], "disentangle"), np.float32(0))


def entangle(first: Names, second: Names, strength: Any = 1.0) -> Target:
    """Raise the saddles that `disentangle` would lower, until their interaction is `strength`.

    >>> described = tcr.describe(features, {"a": concept, "b": concept})
    >>> bool(tcr.loss(described, tcr.entangle("a", "b")) < 1e-8)
    True
    """
    strength = as_scalar(strength, "strength", 0, 1)
    return _Merges(_names([first], "entangle"), _names([second], "entangle"), strength)


def match(
    other: TCR, known: Names | None = None, *, signature_weight: Any = None, epsilon: Any = None
) -> Target:
    """Move the whole diagram onto that of `other`, which receives no gradient.

    Args:
        other: a TCR with the same score and interaction, from features of any width.
        known: the concepts matched with their namesakes in `other`; the rest are assigned
            optimally. `None` means all of them, and `()` none.
        signature_weight: the weight of signatures in the ground metric.
        epsilon: assign smoothly, by Sinkhorn with this regularisation.

    >>> described = tcr.describe(features, {"concept": concept, "task": task})
    >>> float(tcr.loss(described, tcr.match(described)))
    0.0
    """
    return _Match(
        other,
        None if known is None else _names([known], None),
        _signature_weight(signature_weight),
        None if epsilon is None else as_setting(epsilon, "epsilon", strict=True),
    )


def _names(groups: Iterable[Names], required_by: str | None) -> tuple[Name, ...]:
    listed = (
        np.asarray(g, object).ravel() if not isinstance(g, set) else sorted(g) for g in groups
    )
    names = tuple(name for group in listed for name in group)
    if required_by and not names:
        raise ValueError(f"`{required_by}` was given no concept. Pass names or indices.")
    return names


def _signature_weight(weight: Any) -> Any:
    return None if weight is None else as_scalar(weight, "signature_weight")


def _members(described: TCR, names: tuple[Name, ...]) -> Bool[np.ndarray, "k"]:
    return np.isin(np.arange(len(described.names)), [described.index(name) for name in names])


def _signatures(*described: TCR) -> list[Array]:
    found = [one.signatures for one in described if one.signatures is not None]
    if len(found) < len(described):
        raise ValueError(
            f"`signature_weight` was given, but {described[0].score} has no signatures. "
            "Use a score that has, such as `Covariance()`."
        )
    if len({signatures.shape[1] for signatures in found}) > 1:
        raise ValueError("Signatures of features of different widths cannot be compared.")
    return found


class _Sum(Target):
    first: Target
    second: Target

    def cost(self, described: TCR, reference: TCR | None, q: float) -> Float[Array, ""]:
        return self.first.cost(described, reference, q) + self.second.cost(described, reference, q)


class _Scaled(Target):
    target: Target
    weight: Float[Array, ""]

    def cost(self, described: TCR, reference: TCR | None, q: float) -> Float[Array, ""]:
        cost = self.target.cost(described, reference, q)
        return self.weight.astype(cost.dtype) * cost


class _Scores(Target):
    """Scores go to `value` and signatures to 0; if `value` is `None`, both to the reference's."""

    concepts: tuple[Name, ...] = eqx.field(static=True)
    value: Any
    signature_weight: Float[Array, ""] | None

    def cost(self, described: TCR, reference: TCR | None, q: float) -> Float[Array, ""]:
        if self.value is not None:
            compared, goal = [described], self.value.astype(described.scores.dtype)
        elif reference is not None:
            compared, goal = [described, reference], reference.scores
        else:
            raise ValueError("`preserve` needs the scores to keep. Pass `reference=` to `loss`.")
        costs = safe_power(described.scores - goal, q)
        if self.signature_weight is not None:
            own, *wanted = _signatures(*compared)
            moves = self.signature_weight * (own - sum(wanted))
            costs = costs + safe_power((moves**2).sum(axis=1), q / 2)
        return costs[_members(described, self.concepts)].sum()


class _Merges(Target):
    first: tuple[Name, ...] = eqx.field(static=True)
    second: tuple[Name, ...] = eqx.field(static=True)
    interaction: Any

    def cost(self, described: TCR, reference: TCR | None, q: float) -> Float[Array, ""]:
        first, second = _members(described, self.first), _members(described, self.second)
        if (first & second).any():
            both = described.names[(first & second).argmax()]
            raise ValueError(f"Concept {both!r} is on both sides. Make the two sets disjoint.")
        tree = described.persistence.tree
        ceiling = jax.lax.stop_gradient(described.scores[tree.connectors].min(axis=1))
        costs = safe_power(tree.heights - self.interaction.astype(ceiling.dtype) * ceiling, q)
        return jnp.where(
            tree.joins(jnp.asarray(first), jnp.asarray(second)), costs, 0 * costs
        ).sum()


class _Match(Target):
    other: TCR
    known: tuple[Name, ...] | None = eqx.field(static=True)
    signature_weight: Float[Array, ""] | None
    epsilon: Float[Array, ""] | None

    def cost(self, described: TCR, reference: TCR | None, q: float) -> Float[Array, ""]:
        described.check_comparable(self.other, "other", same_concepts=self.known is None)
        other = jax.lax.stop_gradient(self.other)
        known = described.names if self.known is None else self.known
        rows = sorted({described.index(name) for name in known})
        signatures = None
        if self.signature_weight is not None:
            own, theirs = _signatures(described, other)
            signatures = self.signature_weight * own, self.signature_weight * theirs
        return transport_cost(
            described.diagram,
            other.diagram,
            q,
            pairs=[(row, other.index(described.names[row])) for row in rows],
            signatures=signatures,
            epsilon=self.epsilon,
        )
