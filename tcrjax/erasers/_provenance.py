"""What a saved eraser remembers: how it was judged, and how its rows were embedded."""

import base64
import dataclasses

import numpy as np
from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class Judgement:
    """What `fit` found of an eraser on test rows. It holds no row, and no secret.

    Attributes:
        concepts, verdicts, leakage: each concept's name, its verdict, and what the strongest
            attacker read, or `None` if nothing could be measured.
        task: the name of the label beyond which leakage was measured, if there was one.
        limit: the leakage that "removed" allows.
        test_rows, attacker_rows: the labelled rows that scored the attackers, and that taught them.
        met: whether every verdict is "removed" and the result is of use.
        budgeted: whether the method was "auto", which undertakes to meet the limit.
        retained: the share of the variance that the edit keeps, if it could be measured.
        neighbours, mixing: the share of neighbours that it keeps, and the first concept's mixing.
        is_alignment: whether the method was "align", which is judged by those and by no attacker.

    >>> tcr.fit("leace", features, concept, split=split).eraser.judgement.met
    False
    """

    concepts: tuple[str, ...]
    verdicts: tuple[str, ...]
    leakage: tuple[float | None, ...]
    task: str | None
    limit: float
    test_rows: int
    attacker_rows: int
    met: bool
    budgeted: bool
    retained: float | None = None
    neighbours: float | None = None
    mixing: float | None = None
    is_alignment: bool = False

    @property
    def miss(self) -> str | None:
        """Why a budget was missed, if there was one and it was."""
        if self.met or not self.budgeted:
            return None
        pairs = zip(self.concepts, self.verdicts, strict=True)
        causes = [f'the verdict on {name} is "{own}"' for name, own in pairs if own != "removed"]
        cause = " and ".join(causes) or "it keeps too little to be of use"
        return f"This eraser missed its budget of {100 * self.limit:g}% leakage: {cause}."


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How `tcrjax embed` turned texts or images into rows. It holds none of the user's inputs.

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
