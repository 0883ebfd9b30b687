"""What a PyTorch model gives under an edit."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tcrjax.models._batches import Batch, Seen

from ._hooks import OUTPUT, call, evaluating, hooked, on_device, read, unwrapped
from ._watched import Watched


class TorchOutputs:
    """What `effects` needs of a PyTorch model. Logits stay on its device."""

    def __init__(self, model: Any, batches: list[Batch], output: str | None) -> None:
        self.model, self.watched = model, Watched(model, batches[0])
        self.output, self.two_sided = output, self.watched.tokens.two_sided
        self.causal = getattr(unwrapped(model), "can_generate", bool)()
        known = output is not None or self.watched.survey.flow.streams.sums
        names = [output or self.watched.last_state()] if known else []
        self.batches = list(self.watched.each(batches, self.watched.sites(names, stream=False)))

    def prepare(self, scrubber: Any) -> Any:
        return scrubber._changes()

    def predictions(self, edit: Any, inputs: Any) -> tuple[torch.Tensor, bool]:
        """Logits if the model has them, and whether it has."""
        inputs = tree_map_only(np.ndarray, torch.as_tensor, inputs)
        with evaluating(self.model), hooked(self.model, edit):
            output = call(self.model, on_device(self.model, inputs))
        if isinstance(output, torch.Tensor):
            survey = self.watched.survey
            _, output = self.watched.seen(OUTPUT, output, Batch(inputs, {}))
            if survey.marks[OUTPUT].lineage.carried & survey.skip_path:  # it has no head
                return output.float(), False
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

    def states(self, edit: Any, batch: Batch) -> tuple[str, Seen]:
        """The site that is attacked, and its values."""
        (site,) = self.watched.sites([self.output or self.watched.last_state()], stream=False)
        with evaluating(self.model), hooked(self.model, edit):
            values = read(self.model, batch.inputs, [site.place])[site.place]
        batch, values = self.watched.seen(site.place, values, batch)
        return site.name, (batch, values.float().numpy())
