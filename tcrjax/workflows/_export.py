"""Write a saved eraser or steering for another runtime."""

import dataclasses
from pathlib import Path
from typing import Any

from tcrjax import models
from tcrjax.data import Table, listed, load, read_notes, stored_recipe
from tcrjax.erasers import Recipe, check_leakage, holds_secret
from tcrjax.exporting import FOLDER_CARD, SENTENCES, card_path

from ._fitted import fitted_features


def export(
    saved: Path,
    to: str,
    asked: Recipe,
    sample: Table | None,
    features_name: str | None,
    text: str,
    out: Path,
    accept_leakage: bool = False,
    with_secret: bool = False,
    strength: float | None = None,
) -> dict[str, Any]:
    """`asked` says how rows from elsewhere were made, which the `sample` of them must confirm."""
    eraser = load(saved)
    if isinstance(eraser, models.Scrubber):
        raise ValueError(
            f"{saved} holds a scrubber, which ships inside its model: `tcrjax scrub` wrote that "
            "as the folder 'model', and transformers loads it."
        )
    if isinstance(eraser, models.Steering):
        if to != "gguf":
            raise ValueError(
                f"{saved} holds steering vectors, which go --to gguf, or inside the folder 'model' "
                "that `tcrjax steer` writes."
            )
        check = eraser.to_gguf(out, 1.0 if strength is None else strength)
        notes = [str(check), f"Give llama.cpp the same model, and --control-vector {out}"]
        return {"out": str(out), "to": to, "difference": check.difference, "notes": notes}
    if to == "gguf" or strength is not None:
        raise ValueError(
            f"--to gguf and --strength are for what `tcrjax steer` writes, and {saved} is not that."
        )
    if to != SENTENCES and asked != Recipe(""):
        raise ValueError(f"--to {to} writes no encoder. Drop --model and the encoder's options.")
    leaks, recipe = check_leakage(eraser, accept_leakage), getattr(eraser, "recipe", None)
    features = texts = None
    if table := sample:
        names, columns = fitted_features(table, saved, eraser, read_notes(saved), features_name)
        features, _ = next(table.feature_batches(names, (), columns))
        if to == SENTENCES:
            texts, _ = next(table.texts(table.require(text, "--text"), len(features)))
            recipe = recipe or stored_recipe(Path(table.origin), names)
    check = models.export(
        eraser,
        out,
        to,
        _encoder(recipe, asked) if to == SENTENCES else None,
        features=features,
        texts=texts,
        accept_leakage=accept_leakage,
        with_secret=with_secret,
        overwrite=True,  # which the command has settled
    )

    notes, named = [*leaks, str(check)], eraser.encoding
    if holds_secret(eraser):
        notes.append("It holds the secret of the eraser's noise, so pass on only its outputs.")
    if to != SENTENCES:
        notes.append(f"It takes rows of width {eraser.widths[-1]}.")
        if getattr(eraser, "class_ids", None):
            notes.append("Its second input is each row's class, numbered as its card says.")
        if named and named.has_text:
            notes.append("It does not encode the table: give it a 0/1 column for each category.")
        if named:
            notes.append(f"Their columns are {listed(named.outputs)}, in that order. See --json.")
    elif (out / "eraser.py").exists():
        notes.append("The eraser is code, in eraser.py. Load it with trust_remote_code=True.")
    card = out / FOLDER_CARD if to == SENTENCES else card_path(out)
    return {
        "out": str(out),
        "to": to,
        "model": asked.model or (recipe and recipe.model),
        "columns": named and named.outputs,
        "card": str(card),
        "difference": check.difference,
        "notes": [*notes, f"Its verdict and limits are in {card}."],
    }


def _encoder(recorded: Recipe | None, asked: Recipe) -> Recipe | None:
    """The recorded recipe, perhaps with its model in another place, or else the one asked for."""
    if recorded is None:
        return asked if asked.model else None
    if asked != Recipe(asked.model):
        raise ValueError(
            "`tcrjax embed` recorded how these rows were made, and only that was judged. Drop "
            "--pooling, --normalize, --max-tokens and --prefix."
        )
    return dataclasses.replace(recorded, model=asked.model or recorded.model)
