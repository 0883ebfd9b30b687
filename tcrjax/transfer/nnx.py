"""The transfer loss and the penalty as Flax NNX modules, which carry their own state."""

from collections.abc import Callable, Hashable
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from tcrjax.concepts import TCR, Memory, init_memory

from ._bank import Bank, init_bank
from ._loss import loss

__all__ = ["BankState", "Penalty", "TransferLoss"]


class BankState(nnx.Variable[Bank | Memory]):
    """The variable of a `Bank` or a `Memory`. It is no `nnx.Param`, so optimisers leave it alone.

    >>> list(nnx.state(TransferLoss(200, 2, 2), BankState))
    ['bank']
    """


class _Banked(nnx.Module):
    def __init__(self, state: Bank | Memory, axis_name: Hashable | None) -> None:
        self.bank, self.axis_name = BankState(state), axis_name
        self.deterministic = False  # the flag that `.eval()` and `.train()` set

    def _step(self, term: Callable[..., Any], *args: Any, **how: Any) -> Any:
        value, after = term(self.bank.get_value(), *args, axis_name=self.axis_name, **how)
        if not self.deterministic:
            self.bank.set_value(after)
        return value


class TransferLoss(_Banked):
    """`transfer.loss` with its bank inside. After `.eval()`, calls leave the bank as it is.

    >>> codes = np.stack([concept, task], axis=1).astype(float)
    >>> transfer = TransferLoss(size=200, dim=2, num_concepts=2)
    >>> bool(transfer(features[:, 2:], codes, tcr.describe(features, codes)) > 0.5)
    True
    """

    def __init__(
        self,
        size: int,
        dim: int,
        num_concepts: int,
        *,
        axis_name: Hashable | None = None,
        q: float = 2,
    ) -> None:
        super().__init__(init_bank(size, dim, num_concepts), axis_name)
        self.q = q

    def __call__(
        self, features: Any, concepts: Any, teacher: TCR, *, weights: Any = None
    ) -> Float[Array, ""]:
        return self._step(loss, features, concepts, teacher, weights=weights, q=self.q)


class Penalty(_Banked):
    """`Memory.penalty` with its memory inside. After `.eval()`, calls leave the memory as it is.

    >>> bool(Penalty(size=96, dim=4)(features[:32], concept[:32] == 1) > 0.5)
    True
    """

    def __init__(
        self, size: int, dim: int, num_concepts: int = 1, *, axis_name: Hashable | None = None
    ) -> None:
        super().__init__(init_memory(size, dim, num_concepts), axis_name)

    def __call__(
        self, hidden: Any, concept: Any, *, given: Any = None, weights: Any = None
    ) -> Float[Array, ""]:
        return self._step(Memory.penalty, hidden, concept, given=given, weights=weights)
