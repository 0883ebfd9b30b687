"""Trace or scrub a pretrained model on a table of texts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import models, report
from tcrjax.core import Progress, plain, quiet, staging
from tcrjax.data import SCRUBBER_FILE, serialise
from tcrjax.datasets import as_limit
from tcrjax.erasers import check_options, plan_of
from tcrjax.evaluation import verdict_fields
from tcrjax.exporting import FOLDER_CARD, scrubbed_card

from ._output import write_outputs
from ._texts import Corpus, Texts, at_most, load_model, read_corpus, split_rows


def trace(
    given: Texts, out: Path, pooling: str | None = None, progress: Progress = quiet
) -> dict[str, Any]:
    """Write `trace.json` and `report.html`, and return the former."""
    corpus = read_corpus(given)
    model = load_model(given, corpus, progress)
    every = np.ones(len(corpus.batches.rows), bool)
    batches = at_most(corpus, every, given.max_texts, given.seed, "Traced")
    traced = models.trace(model.network, batches, given.sites, pooling=pooling, progress=progress)
    summary = about_texts(given, corpus) | models.trace_summary(traced)
    return write_outputs(out, "trace.json", summary, report.trace_page(summary, traced))


def scrub(
    given: Texts,
    out: Path,
    method: str = "leace",
    settings: Mapping[str, Any] | None = None,
    split: str | None = None,
    held_out: int = 2000,
    layers: bool = True,
    limit: float = 0.1,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write the scrubber, the folded `model`, `metrics.json` and `report.html`."""
    as_limit(limit, "--max-leakage")
    options, folder = dict(settings or {}), out / "model"
    check_options({k: v for k, v in options.items() if k != "offset"}, plan_of("leace"))
    require_own_model(folder, SCRUBBER_FILE, "scrub")
    corpus = read_corpus(given)
    train_rows, test_rows = split_rows(given, corpus, split)
    model = load_model(given, corpus, progress)
    train = at_most(corpus, train_rows, given.max_texts, given.seed, "Fitted on")
    test = at_most(corpus, test_rows, held_out, given.seed, "Measured on")
    rows = corpus.notes[-2:]  # how many fitted, and how many measure

    network = model.network
    scrubber = models.scrub(network, train, given.sites, method, progress=progress, **options)
    key, each = jax.random.key(given.seed), train if layers else None
    measuring: Any = {"mask_token": model.mask_token, "limit": limit, "progress": progress}
    found = models.effects(scrubber, network, test, key=key, train=each, **measuring)
    assert found.scorecard is not None
    summary = about_texts(given, corpus) | verdict_fields(found.scorecard)
    summary |= models.effects_summary(found)
    summary |= {"method": method, "sites": scrubber.sites, "ranks": scrubber.ranks}
    summary["warnings"] = list(found.scorecard.warnings)

    folded = folded_or_none(scrubber, model, folder, summary, progress)
    summary = plain(summary)
    saved = serialise(scrubber, {"model": given.model})
    with staging(out, str(out)) as staged:
        if folded is not None:
            usage, check = model.save(folded, staged / folder.name, scrubber, next(iter(test))[0])
            card = scrubbed_card(summary, rows, usage, check)
            (staged / folder.name / FOLDER_CARD).write_text(card, "utf-8")
            summary["notes"].append(str(check))
        page = report.scrub_page(summary)
        return write_outputs(staged, "metrics.json", summary, page, {SCRUBBER_FILE: saved})


def require_own_model(folder: Path, saved: str, command: str) -> None:
    if folder.exists() and not folder.with_name(saved).exists():
        raise ValueError(
            f"{folder} was not written by `tcrjax {command}`. Give --out another folder."
        )


def folded_or_none(
    edit: Any, model: models.TextModel, folder: Path, summary: dict[str, Any], progress: Progress
) -> Any:
    """The model with the edit in its weights. The summary gains where it goes, or why not."""
    progress("folding the edits", 0, 1)
    try:
        folded, summary["folded"] = edit.fold(model.published()), str(folder)
    except ValueError as error:
        if folder.exists():  # an earlier model must not be lost, nor be taken for this one
            raise ValueError(
                f"This edit cannot be folded, so it has no model to replace {folder} with. Give "
                f"--out another folder. {error}"
            ) from error
        folded = summary["folded"] = None
        summary["headlines"].append(f"No model was written. {error}")
    return folded


def about_texts(given: Texts, corpus: Corpus) -> dict[str, Any]:
    return {
        "file": given.table.origin,
        "model": given.model,
        "seed": given.seed,
        "concepts": list(corpus.batches.concepts),
        "within": None,
        "notes": corpus.notes,
    }
