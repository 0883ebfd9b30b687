"""Steer a pretrained language model with a table of labelled texts."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import models, report
from tcrjax.core import Progress, as_scalar, plain, quiet, staging
from tcrjax.data import STEERING_FILE, Table, serialise
from tcrjax.exporting import FOLDER_CARD, steered_card

from ._columns import find_concepts
from ._models import about_texts, folded_or_none, require_own_model
from ._output import write_outputs
from ._texts import Texts, at_most, load_model, read_corpus, split_rows

PLAIN_TOKENS, MOST_PROMPTS = 128, 128


def steer(
    given: Texts,
    out: Path,
    toward: str,
    max_kl: float = 0.15,
    keep: Sequence[str] = (),
    ordinary: Table | None = None,
    method: str = "trained",
    steps: int = 32,
    split: str | None = None,
    held_out: int = 64,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write the steering, the folded `model` if it folds, `metrics.json` and `report.html`."""
    as_scalar(max_kl, "--max-kl", 0, strict=True)
    require_own_model(folder := out / "model", STEERING_FILE, "steer")
    kept = list(find_concepts(given.table, keep)) if keep else []
    if len(set(find_concepts(given.table, given.concepts)) - set(kept)) != 1:
        raise ValueError("Give --concept one column to steer, and --keep only others.")
    # The labels describe a decoder's texts, which may all answer one prompt.
    columns: Any = {"concepts": [*given.concepts, *keep], "source": given.source or given.target}
    corpus = read_corpus(dataclasses.replace(given, **columns))
    unlabelled = {"table": ordinary, "concepts": (), "source": None}
    prose: Any = ordinary and read_corpus(dataclasses.replace(given, **unlabelled)).batches  # type: ignore[arg-type]
    train_rows, test_rows = split_rows(given, corpus, split)
    model = load_model(given, corpus, progress)
    train = at_most(corpus, train_rows, given.max_texts, given.seed, "Fitted on")
    test = at_most(corpus, test_rows, held_out, given.seed, "Measured on")
    rows = corpus.notes[-2:]
    halves: list[Any] = [None, None]
    if ordinary:
        prose.tokenizer, prose.max_tokens = model.tokenizer, min(train.max_tokens, PLAIN_TOKENS)
        order = np.random.default_rng(given.seed).permutation(len(prose.rows))
        if len(order) < 8:
            raise ValueError(f"{ordinary.origin} has {len(order)} texts. Give --plain 100 or more.")
        halves = [prose[order[len(order) // 4 :]], prose[order[: len(order) // 4]]]
    corpus.notes.append(
        f"Ordinary text is {ordinary.origin if ordinary else 'sampled from the model'}."
    )

    network, shared = model.network, {"key": jax.random.key(given.seed), "progress": progress}
    fitting: Any = {"keep": kept, "method": method, "sites": given.sites, "steps": steps} | shared
    steering = models.steer(
        network, train, toward, halves[0], max_kl, openings=_prompts(train), **fitting
    )
    measuring: Any = {"tokenizer": model.tokenizer, "openings": _prompts(test)} | shared
    found = models.steering_effects(steering, network, test, halves[1], **measuring)
    summary = about_texts(given, corpus) | models.steering_summary(found)
    settings = "concept", "toward", "keep", "method", "max_kl", "kl", "drift", "sites"
    summary |= {name: getattr(steering, name) for name in settings}
    summary["headlines"][:0] = steering.headlines

    folded = folded_or_none(steering, model, folder, summary, progress)
    summary = plain(summary)
    saved = serialise(steering, {"model": given.model})
    with staging(out, str(out)) as staged:
        if folded is not None:
            usage, check = model.save(folded, staged / folder.name, steering, next(iter(test))[0])
            card = steered_card(summary, rows, usage, check)
            (staged / folder.name / FOLDER_CARD).write_text(card, "utf-8")
            summary["notes"].append(str(check))
        page = report.steer_page(summary)
        return write_outputs(staged, "metrics.json", summary, page, {STEERING_FILE: saved})


def _prompts(batches: models.TextBatches) -> models.TextBatches | None:
    """Each chat up to where its last answer starts. Other texts have no prompts."""
    chats = [
        own for row in batches.rows[:MOST_PROMPTS] if models.is_chat(own := batches.texts[row])
    ]
    if not chats or batches.targets:
        return None
    asked = [list(own[:-1] if own[1:] and own[-1]["role"] == "assistant" else own) for own in chats]
    texts = batches.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    return models.TextBatches(batches.tokenizer, texts, max_tokens=batches.max_tokens)
