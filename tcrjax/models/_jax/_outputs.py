"""What a JAX model gives under an edit."""

from typing import Any

import equinox as eqx
import numpy as np
from scipy.special import log_softmax

from tcrjax.core import compiled
from tcrjax.models._batches import Batch, Seen

from ._passes import _call, _family, _path, _values, wrap


class JaxOutputs:
    """What `effects` needs of a JAX model."""

    causal = False  # it cannot be told, so `labels` are already those of each output
    two_sided = False
    exp = staticmethod(np.exp)

    def __init__(self, model: Any, batches: list[Batch], output: str | None, call: Any) -> None:
        self.batches = batches
        self.model, self.output, self.call = _family(model).as_pytree(model), output, call

    def prepare(self, scrubber: Any) -> Any:
        return dict(zip(scrubber.sites, scrubber.erasers, strict=True))

    def predictions(self, edit: Any, inputs: Any) -> tuple[np.ndarray, bool]:
        """What the model returns, and whether that can be logits."""
        values = _returned(self.model, edit, inputs, self.call)
        if not eqx.is_inexact_array(values) or values.ndim < 2:
            raise ValueError(
                "The model must return one array of logits, with a row for each sequence or token. "
                "Pass a `call(model, inputs)` that does."
            )
        return np.asarray(values, np.float32), values.shape[-1] > 1

    def log_softmax(self, logits: np.ndarray) -> np.ndarray:
        return log_softmax(logits, -1)

    def states(self, edit: Any, batch: Batch) -> tuple[str, Seen]:
        """The site that is attacked, and its values."""
        if (site := self.output) is None:
            return "the output", (batch, self.predictions(edit, batch.inputs)[0])
        found = _values(self.model, edit, batch.inputs, (_path(site),), self.call)
        if site not in found:
            raise ValueError(f"`output` is {site!r}, but must be one of {list(found)}.")
        return site, (batch, np.asarray(found[site], np.float32))


@compiled
def _returned(model: Any, erasers: Any, inputs: Any, call: Any) -> Any:
    return _call(wrap(_family(model).evaluating(model), erasers), inputs, call)
