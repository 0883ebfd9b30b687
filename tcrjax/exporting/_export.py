"""Write an eraser in a form that runs without tcrjax and JAX, and try it before it is named."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.core import as_rows, check_finite, staging
from tcrjax.editing import Scale, Transform, apply_on_host
from tcrjax.erasers import Recipe, check_leakage, check_secret, holds_secret, parts
from tcrjax.pretrained import require_packages
from tcrjax.translation import to_torch

from ._card import card_path, eraser_card
from ._check import ExportCheck, Vectors, check_export, tolerance
from ._sentences import SENTENCES, write_encoder

# What each needs to be written and tried.
FORMATS = {
    "onnx": ("torch", "onnxscript", "onnxruntime"),
    "torch": ("torch",),
    SENTENCES: ("torch", "sentence_transformers"),
}
USAGE = {
    "onnx": "edited = onnxruntime.InferenceSession(path).run(None, {{{named}}})[0]",
    "torch": "edited = torch.export.load(path).module()({inputs})",
}
TRIED_ROWS = 512


def export(
    eraser: Transform,
    path: str | PathLike[str],
    to: str,
    model: Any = None,
    *,
    features: Any = None,
    texts: Sequence[Any] | None = None,
    accept_leakage: bool = False,
    with_secret: bool = False,
    overwrite: bool = False,
) -> ExportCheck:
    """Write an eraser for another runtime, with a model card, and return the check of it.

    `path` appears only once that runtime has loaded the export, and given the eraser's own rows.

    Args:
        eraser: any eraser, or another transform. If it takes each row's class, so does the export,
            as a second input `classes` that holds its `class_ids` in int64.
        path: the file, or for sentence-transformers a new folder.
        to: "onnx", for a graph from `features` to `edited`; "torch", for `torch.export.load`;
            both take float32 of shape (rows, width). Or "sentence-transformers", for the encoder
            followed by the eraser. Unless that is linear or a ReLU network, it is written as
            code, which `trust_remote_code=True` loads.
        model: the encoder: its name, its folder or the loaded model, which is copied. By default
            it is that of the eraser's `recipe`, and any other is refused.
        features, texts: some of the rows that fitted the eraser, on which the export is tried, and
            their texts. Without a recipe, the encoder must give these rows for these texts.
        accept_leakage: write it even if it records a `miss`.
        with_secret: write it even if it adds noise, which anyone with the export can remove.
            Only the owner can then read what is written.
        overwrite: replace a folder that holds a sentence-transformers model.
    """
    if to == "gguf" and hasattr(eraser, "to_gguf"):  # steering, which a later layer defines
        return eraser.to_gguf(path)
    if to not in FORMATS:
        raise ValueError(f"`to` must be one of {', '.join(FORMATS)}, but is {to!r}.")
    if not isinstance(eraser, Transform):
        raise ValueError(
            f"Only an eraser can be exported, and this is a {type(eraser).__name__}. A scrubber "
            "ships inside its model: use `scrubber.fold(model)`. Steering also goes to 'gguf'."
        )
    if to != SENTENCES and (model is not None or texts is not None):
        raise ValueError(f"An export to {to} holds no encoder, so it takes no model or texts.")
    if to == SENTENCES and getattr(eraser, "needs_label", False):
        raise ValueError(
            "This eraser needs each row's concept, and a sentence-transformers model is given only "
            "texts. Export it to onnx or torch, and run that after the encoder. Or fit one that "
            "needs no label, such as leace."
        )
    check_leakage(eraser, accept_leakage)
    check_secret(eraser, with_secret)
    require_packages(*FORMATS[to], extras="embed,export")
    program = to_torch(eraser).eval()  # which refuses what no format can hold
    recorded = getattr(eraser, "recipe", None)
    # The command describes an encoder by a recipe of its own.
    recipe, model = (model, None) if isinstance(model, Recipe) else (recorded, model)
    if features is not None:
        check_finite(features := eraser._checked(features), "features")
        features = np.asarray(as_rows(features), np.float32)
    target = Path(path).resolve()
    _check_target(path, to, overwrite, [model, *(own.model for own in (recipe, recorded) if own)])

    with staging(target.parent, str(path), private=holds_secret(eraser)) as folder:
        if to == SENTENCES:
            return write_encoder(eraser, folder / target.name, recipe, model, features, texts)
        return _write_program(eraser, program, folder / target.name, recipe, to, features)


def _check_target(path: Any, to: str, overwrite: bool, models: Sequence[Any]) -> None:
    target = Path(path).resolve()
    for model in (own for own in models if isinstance(own, str | PathLike)):
        if Path(model).is_dir() and Path(model).resolve().is_relative_to(target):
            raise ValueError(
                f"{path} holds the encoder itself. Name a new file or folder to write."
            )
    if to == SENTENCES and target.is_file():
        raise ValueError(f"{path} is a file. Name a new folder to write.")
    if not target.is_dir():
        return
    replaceable = not any(target.iterdir()) or (overwrite and (target / "modules.json").exists())
    if to != SENTENCES or not replaceable:
        raise ValueError(f"{path} is a folder that exists. Name a new file or folder to write.")


def _write_program(
    eraser: Transform,
    program: Any,
    path: Path,
    recipe: Recipe | None,
    to: str,
    rows: Vectors | None,
) -> ExportCheck:
    import torch

    rows, described = _rows_to_try(eraser, recipe, rows)
    inputs, ids = {"features": rows}, getattr(eraser, "class_ids", {})
    example = [torch.zeros(3, eraser.widths[-1])]
    if ids:  # every class is tried
        rows = np.resize(rows, (max(len(rows), len(ids)), rows.shape[1]))
        inputs = {
            "features": rows,
            "classes": np.resize(np.array([*ids.values()], np.int64), len(rows)),
        }
        example.append(torch.zeros(3, dtype=torch.int64))
    counts = ({0: torch.export.Dim("rows")},) * len(example)
    traced = torch.export.export(program, tuple(example), dynamic_shapes=counts)
    if to == "torch":
        torch.export.save(traced, file := io.BytesIO())
        path.write_bytes(file.getvalue())
        with path.open("rb") as saved:
            module = torch.export.load(saved).module()
        library, found = "torch.export", module(*map(torch.tensor, inputs.values()))
    else:
        import onnxruntime

        names: Any = {"input_names": list(inputs), "output_names": ["edited"]}
        with _quietly():
            # Its optimiser takes constants that are close to 0 or 1 for exactly that.
            graph: Any = torch.onnx.export(traced, verbose=False, optimize=False, **names)
        path.write_bytes(graph.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(path.read_bytes())
        library, (found,) = "onnxruntime", session.run(["edited"], inputs)
    labelled: Any = eraser
    judged = labelled(rows, np.resize([*ids], len(rows))) if ids else apply_on_host(eraser, rows)
    found, judged = np.asarray(found), np.asarray(judged)
    check = check_export(library, described, found, judged, tolerance(eraser))
    named = '"features": rows' + (', "classes": classes' if ids else "")
    usage = USAGE[to].format(named=named, inputs="rows, classes" if ids else "rows")
    usage += f"  # float32, of shape (n, {eraser.widths[-1]})"
    card = eraser_card("A concept eraser", eraser, usage, check, recipe)
    card_path(path).write_text(card, "utf-8")
    return check


def _rows_to_try(
    eraser: Transform, recipe: Recipe | None, rows: Vectors | None
) -> tuple[Vectors, str]:
    """The most realistic rows at hand, and words for them."""
    if rows is not None:
        return rows[:TRIED_ROWS], f"{len(rows[:TRIED_ROWS])} of the user's rows"
    if recipe and recipe.probes:
        return recipe.probe_rows, f"the encoder's rows for {len(recipe.probes)} fixed inputs"
    drawn = np.random.default_rng(0).normal(size=(TRIED_ROWS, eraser.widths[-1]))
    for scale in parts(eraser, Scale)[:1]:
        if scale.widths == eraser.widths:
            drawn = drawn / np.where(scale.factor == 0, 1, scale.factor) + np.asarray(scale.origin)
    return drawn.astype(np.float32), f"{TRIED_ROWS} random rows"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on packages that it could also use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
