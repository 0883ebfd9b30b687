"""What must be settled before an eraser, or its output, leaves its owner's hands."""

from typing import Any

import jax

from tcrjax.editing import Noise, NoisyLinear

from ._eraser import Eraser


def holds_secret(value: Any) -> bool:
    """Whether any part of a pytree adds noise, which its holder can take off again."""
    return bool(parts(value, Noise | NoisyLinear))


def check_leakage(value: Any, accept_leakage: bool) -> list[str]:
    """Refuse an eraser that records a miss, unless accepted, and say what it is known to leave."""
    lines = []
    for eraser in parts(value, Eraser):
        if eraser.miss and not accept_leakage:
            raise ValueError(
                f"{eraser.miss} To use it as it is, add --accept-leakage, or in Python "
                "`accept_leakage=True`."
            )
        if eraser.miss:
            lines.append(eraser.miss)
        elif (found := eraser.judgement) and found.is_alignment:
            lines.append(
                "This is an alignment, so the output may still give each row's class away."
            )
        elif found:
            pairs = zip(found.concepts, found.verdicts, strict=True)
            if left := [f'on {name} was "{own}"' for name, own in pairs if own != "removed"]:
                lines.append(
                    f"The output may still give the concept away: the verdict {' and '.join(left)}."
                )
    return lines


def check_secret(value: Any, with_secret: bool) -> None:
    if holds_secret(value) and not with_secret:
        raise ValueError(
            "This eraser holds the secret of its noise, and whoever has the exported file can take "
            "that noise off. Pass on only the edited rows. Or, for a file that you will keep as "
            "you would a key, add --with-secret, or in Python `with_secret=True`."
        )


def parts(value: Any, kind: Any) -> list[Any]:
    nodes = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
