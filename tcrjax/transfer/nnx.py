"""The transfer loss as a Flax NNX module."""

from collections.abc import Hashable
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from tcrjax.concepts import TCR

from ._bank import Bank, init_bank
from ._loss import loss

__all__ = ["BankState", "TransferLoss"]


class BankState(nnx.Variable[Bank]):
    """The variable that holds a `Bank`. It is no `nnx.Param`, so optimisers leave it alone.

    >>> list(nnx.state(TransferLoss(200, 2, 2), BankState))
    ['bank']
    """


class TransferLoss(nnx.Module):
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
        self.bank = BankState(init_bank(size, dim, num_concepts))
        self.axis_name, self.q = axis_name, q
        self.deterministic = False  # the flag that `.eval()` and `.train()` set

    def __call__(
        self, features: Any, concepts: Any, teacher: TCR, *, weights: Any = None
    ) -> Float[Array, ""]:
        before = self.bank.get_value()
        value, after = loss(
            before, features, concepts, teacher, self.axis_name, weights=weights, q=self.q
        )
        if not self.deterministic:
            self.bank.set_value(after)
        return value
