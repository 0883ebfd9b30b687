"""What a PyTorch model gives under an edit."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ._flow import stream_sites
from ._hooks import evaluating, forward, hooked, read


class TorchOutputs:
    """What `effects` needs of a PyTorch model. Logits stay on its device."""

    def __init__(self, model: Any, output: str | None) -> None:
        self.model, self.output = model, output
        self.causal = getattr(model, "can_generate", bool)()

    def prepare(self, scrubber: Any) -> Any:
        return scrubber._changes()

    def predictions(self, edit: Any, inputs: Any) -> tuple[torch.Tensor, bool]:
        """Logits if the model has them, and whether it has. A bare tensor is taken to be such."""
        with evaluating(self.model), hooked(self.model, edit):
            output = forward(self.model, tree_map_only(np.ndarray, torch.as_tensor, inputs))
        logits = output if isinstance(output, torch.Tensor) else getattr(output, "logits", None)
        if logits is not None:
            # One column is a score, which a softmax would hide.
            return (logits, True) if logits.shape[-1] > 1 else (logits.float(), False)
        if (states := getattr(output, "last_hidden_state", None)) is not None:
            return states.float(), False
        raise ValueError("The model must return a tensor, `logits` or `last_hidden_state`.")

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().log_softmax(-1)

    exp = staticmethod(torch.exp)

    def states(self, edit: Any, inputs: Any) -> tuple[str, np.ndarray]:
        """The site that is attacked, and its values."""
        site = self.output or _last_hidden_site(self.model)
        with evaluating(self.model), hooked(self.model, edit):
            return site, read(self.model, inputs, {site: site})[site].float().numpy()


def _last_hidden_site(model: Any) -> str:
    body = getattr(model, "base_model", model)
    if body is model and not hasattr(model, "config"):
        return stream_sites(model)[-1]
    return next(path for path, own in model.named_modules() if own is body)
