"""The transfer loss and the penalty as Flax Linen modules, which carry their own state."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from flax import linen
from jaxtyping import Array, Float

from tcrjax.concepts import TCR, Memory, init_memory

from ._bank import init_bank
from ._loss import loss

__all__ = ["Penalty", "TransferLoss"]


class _Banked(linen.Module):
    size: int
    axis_name: Hashable | None = None

    def _step(
        self, init: Callable[..., Any], term: Callable[..., Any], *args: Any, **how: Any
    ) -> Any:
        bank = self.variable("bank", "rows", init, self.size)
        # `init` usually runs outside the mapped axis, and its batch is only an example.
        axis_name = None if self.is_initializing() else self.axis_name
        value, after = term(bank.value, *args, axis_name=axis_name, **how)
        if self.is_mutable_collection("bank") and not self.is_initializing():
            bank.value = after
        return value


class TransferLoss(_Banked):
    """`transfer.loss` with its bank in the collection "bank", which moves only if it is mutable.

    >>> codes = np.stack([concept, task], axis=1).astype(float)
    >>> inputs = features[:, 2:], codes, tcr.describe(features, codes)
    >>> transfer = TransferLoss(size=200)
    >>> variables = transfer.init(jax.random.key(0), *inputs)
    >>> value, variables = transfer.apply(variables, *inputs, mutable=["bank"])
    >>> bool(variables["bank"]["rows"].full)
    True
    """

    q: float = 2

    @linen.compact
    def __call__(
        self, features: Any, concepts: Any, teacher: TCR, *, weights: Any = None
    ) -> Float[Array, ""]:
        init = functools.partial(init_bank, dim=features.shape[-1], num_concepts=len(teacher.names))
        return self._step(init, loss, features, concepts, teacher, weights=weights, q=self.q)


class Penalty(_Banked):
    """`Memory.penalty` with its rows in the collection "bank", which moves only if it is mutable.

    >>> inputs, penalty = (features[:32], concept[:32] == 1), Penalty(size=96)
    >>> variables = penalty.init(jax.random.key(0), *inputs)
    >>> value, variables = penalty.apply(variables, *inputs, mutable=["bank"])
    >>> int(variables["bank"]["rows"].weights.sum())
    32
    """

    num_concepts: int = 1

    @linen.compact
    def __call__(
        self, hidden: Any, concept: Any, *, given: Any = None, weights: Any = None
    ) -> Float[Array, ""]:
        init = functools.partial(init_memory, dim=hidden.shape[-1], num_concepts=self.num_concepts)
        return self._step(init, Memory.penalty, hidden, concept, given=given, weights=weights)
