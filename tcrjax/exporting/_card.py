"""The model card beside an export. It holds no row, no text of the user's and no secret."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tcrjax
from tcrjax.core import percent
from tcrjax.editing import Transform
from tcrjax.erasers import Eraser, Recipe, holds_secret

from ._check import ExportCheck

FOLDER_CARD = "README.md"
LIKE_THE_TEST = (
    "The verdict holds for inputs like those that were tested, against attackers like tcrjax's "
    "with as many labelled rows. It is evidence, not proof."
)
LIKE_THE_ROWS = "These figures hold for inputs like those that were tested."
KEEP_PRECISION = "Run it in float32. Rounding or quantising its weights can bring the concept back."
SECRET = (
    "**Keep this as you would a key.** Its weights hold the secret of its noise, and whoever has "
    "them can remove the noise. Pass on only its outputs."
)


def card_path(exported: Path) -> Path:
    """The card of an export that is one file."""
    return exported.with_name(f"{exported.name}.md")


def eraser_card(
    title: str, eraser: Transform, usage: str, check: ExportCheck, recipe: Recipe | None
) -> str:
    """`recipe` is that of the encoder which the export includes, or else which must precede it."""
    method = f" by the method {_text(eraser.method)}" if isinstance(eraser, Eraser) else ""
    about = [f"It was fitted{method} with tcrjax, on rows of {eraser.widths[-1]} columns."]
    if recipe:
        about.append(_recipe_line(recipe))
    elif eraser.encoding:
        about.append(f"In order, they are {', '.join(map(_text, eraser.encoding.outputs))}.")
    if ids := getattr(eraser, "class_ids", None):
        listed = ", ".join(f"{number} for {_text(name)}" for name, number in ids.items())
        about.append(
            f"Its second input, `classes`, holds an int64 for each row: {listed}. Any other number "
            "gives a row of NaN."
        )
    found = getattr(eraser, "judgement", None)
    if found and found.is_alignment:
        limits = ["It hides nothing, since a probe may still name a row's class.", LIKE_THE_ROWS]
        mixing = [
            f"{_text(found.concepts[0])}: **{found.verdicts[0]}**. Among {found.test_rows:,} "
            f"held-out rows, its classes mix to {percent(found.mixing)} of what chance gives, and "
            f"{percent(found.neighbours)} of a row's 10 nearest neighbours are kept."
        ]
        return _card("An alignment", [" ".join(about)], mixing, usage, check, limits, "aligned")
    limits = [
        LIKE_THE_TEST,
        "It holds for the outputs as they are. Scaling them to length 1, as cosine similarity "
        "does, or putting other features beside them, was not judged.",
        KEEP_PRECISION,
    ]
    opening = [SECRET] if holds_secret(eraser) else []
    return _card(title, [*opening, " ".join(about)], _verdicts(eraser), usage, check, limits)


def scrubbed_card(
    summary: Mapping[str, Any], rows: Sequence[str], usage: str, check: ExportCheck
) -> str:
    """`summary` is that of `tcrjax scrub`, and `rows` say which texts fitted and tested it."""
    concepts = ", ".join(map(_text, summary["concepts"]))
    about = (
        f"This is {_model(summary['model'])}, edited by tcrjax's method {_text(summary['method'])} "
        f"so that on the fitting texts no linear reader finds {concepts} at "
        f"{len(summary['sites'])} places inside it. The edits are in its weights. The verdict "
        "below is on its output."
    )
    limits = [
        "Each edit stops a linear reader on texts like those that fitted it. Later layers can "
        "compute the concept again, and on other texts an edit may be too weak or too strong.",
        LIKE_THE_TEST,
        KEEP_PRECISION,
        "Further training can undo the edits.",
    ]
    found = [_escaped(line) for line in (*summary["headlines"], " ".join(rows))]
    return _card("A scrubbed model", [about], found, usage, check, limits)


def steered_card(
    summary: Mapping[str, Any], rows: Sequence[str], usage: str, check: ExportCheck
) -> str:
    """As `scrubbed_card`, for `tcrjax steer`."""
    about = (
        f"This is {_model(summary['model'])}, with steering vectors of strength 1 added to "
        f"{len(summary['sites'])} of its biases by tcrjax."
    )
    limits = [LIKE_THE_ROWS, "Steering makes a class more likely. It does not rule out the others."]
    found = [_escaped(line) for line in (*summary["headlines"], " ".join(rows))]
    return _card("A steered model", [about], found, usage, check, limits, "steered")


def _card(
    title: str,
    about: Sequence[str],
    verdicts: Sequence[str],
    usage: str,
    check: ExportCheck,
    limits: Sequence[str],
    outcome: str = "removed",
) -> str:
    paragraphs = [
        f"# {title}",
        *about,
        f"## What was {outcome}",
        *verdicts,
        "## How to run it",
        f"```python\n{usage}\n```",
        f"tcrjax {tcrjax.__version__} wrote it. {check}",
        "## Limits",
        "\n".join(f"- {line}" for line in limits),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _verdicts(eraser: Any) -> list[str]:
    miss = [f"**{_escaped(eraser.miss)}**"] if getattr(eraser, "miss", None) else []
    if (found := getattr(eraser, "judgement", None)) is None:
        return [*miss, "This eraser was not judged, so nothing is known to be removed."]
    lines = []
    for name, verdict, leakage in zip(found.concepts, found.verdicts, found.leakage, strict=True):
        read = (
            "" if leakage is None else f" The strongest attacker's leakage was {percent(leakage)}."
        )
        lines.append(f"- {_text(name)}: **{verdict}**.{read}")
    beyond = f", beyond what {_text(found.task)} reveals" if found.task else ""
    rows = (
        f"Attackers had {found.attacker_rows:,} labelled rows, and were scored on "
        f"{found.test_rows:,} that were held out. Leakage is 0% for a guess and 100% for a perfect "
        f'reading{beyond}. "Removed" means that it was shown to be below {percent(found.limit)}.'
    )
    if found.retained is not None:
        rows += f" The edit keeps {percent(found.retained)} of the variance."
    return [*miss, "\n".join(lines), rows]


def _recipe_line(recipe: Recipe) -> str:
    parts = [f"{recipe.pooling} pooling" if recipe.pooling else "its own pooling"]
    if recipe.prefix:
        parts.append(f"the prefix {_text(recipe.prefix)}")
    if recipe.max_tokens:
        parts.append(f"at most {recipe.max_tokens} tokens")
    if recipe.normalize is not None:
        parts.append("scaling to length 1" if recipe.normalize else "no scaling")
    source = "images" if recipe.modality == "image" else "texts"
    return f"{_model(recipe.model)} made them from {source}, with {', '.join(parts)}."


def _model(name: str) -> str:
    """A folder's place on this machine is of no use to others."""
    return _text(Path(name).resolve().name if Path(name).is_dir() else name)


def _text(name: str) -> str:
    return _escaped(repr(name))


def _escaped(text: str) -> str:
    """A name from the user's table stays text."""
    return re.sub(r"([\\`*_\[\]<>&#|~$])", r"\\\1", text.replace("\n", " "))
