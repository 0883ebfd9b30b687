"""How `tcrjax embed` made rows, which an eraser that was fitted on them remembers for `export`."""

import base64
import dataclasses

import numpy as np
from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides the row of a text or an image. It holds nothing of the user's own ones.

    Attributes:
        model: its name on the Hugging Face hub, or its folder.
        pooling: "mean", "cls" or "last". With `None`, the model makes its own vector.
        normalize: whether rows are scaled to length 1. With `None`, the model decides.
        max_tokens, prefix: where a text is cut, and what is put before it.
        modality: "text" or "image".
        weights: a SHA-256 of the weights that make a row.
        probes: the rows of a few fixed inputs of tcrjax's, by which a change to anything else
            shows, such as the tokenizer. They are float32, in base64.
    """

    model: str
    pooling: str | None = None
    normalize: bool | None = None
    max_tokens: int | None = None
    prefix: str | None = None
    modality: str = "text"
    weights: str | None = None
    probes: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    @property
    def probe_rows(self) -> Float[np.ndarray, "probes d"]:
        return np.stack([np.frombuffer(base64.b64decode(row), "<f4") for row in self.probes])

    def with_fingerprint(self, weights: str, rows: Float[np.ndarray, "probes d"]) -> "Recipe":
        probes = tuple(base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows)
        return dataclasses.replace(self, weights=weights, probes=probes)
