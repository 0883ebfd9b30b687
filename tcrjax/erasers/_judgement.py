"""What an eraser remembers of its scorecard, so that the verdict travels with the file."""

import dataclasses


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

    @property
    def miss(self) -> str | None:
        """Why a budget was missed, if there was one and it was."""
        if self.met or not self.budgeted:
            return None
        pairs = zip(self.concepts, self.verdicts, strict=True)
        causes = [f'the verdict on {name} is "{own}"' for name, own in pairs if own != "removed"]
        cause = " and ".join(causes) or "it keeps too little to be of use"
        return f"This eraser missed its budget of {100 * self.limit:g}% leakage: {cause}."
