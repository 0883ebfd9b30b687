"""The transfer loss as a Flax Linen module."""

from collections.abc import Hashable
from typing import Any

from flax import linen
from jaxtyping import Array, Float

from tcrjax.concepts import TCR

from ._bank import init_bank
from ._loss import loss

__all__ = ["TransferLoss"]


class TransferLoss(linen.Module):
    """`transfer.loss` with its bank in the collection "bank", which moves only if it is mutable.

    >>> codes = np.stack([concept, task], axis=1).astype(float)
    >>> inputs = features[:, 2:], codes, tcr.describe(features, codes)
    >>> transfer = TransferLoss(size=200)
    >>> variables = transfer.init(jax.random.key(0), *inputs)
    >>> value, variables = transfer.apply(variables, *inputs, mutable=["bank"])
    >>> bool(variables["bank"]["rows"].full)
    True
    """

    size: int
    axis_name: Hashable | None = None
    q: float = 2

    @linen.compact
    def __call__(
        self, features: Any, concepts: Any, teacher: TCR, *, weights: Any = None
    ) -> Float[Array, ""]:
        shape = self.size, features.shape[-1], len(teacher.names)
        bank = self.variable("bank", "rows", init_bank, *shape)
        # `init` usually runs outside the mapped axis, and its batch is only an example.
        axis_name = None if self.is_initializing() else self.axis_name
        value, after = loss(
            bank.value, features, concepts, teacher, axis_name, weights=weights, q=self.q
        )
        if self.is_mutable_collection("bank") and not self.is_initializing():
            bank.value = after
        return value
