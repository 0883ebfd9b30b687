"""The commands that work inside a pretrained model."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from . import _options as option
from ._job import Summary, job
from ._printing import print_lines, print_table

Concepts = Annotated[
    list[str],
    typer.Option(
        metavar="NAME",
        help="A column with a label for each text, or a list of one for each word. Several take "
        "commas.",
    ),
]


class Method(enum.StrEnum):
    leace = enum.auto()
    sal = enum.auto()


class Steered(enum.StrEnum):
    trained = enum.auto()
    means = enum.auto()


Pooling = enum.StrEnum("Pooling", "mean cls last none")


def _print_trace(summary: Summary) -> None:
    from tcrjax import models

    print_lines([*summary["headlines"], "", f"{summary['title']}:"])
    print_table(models.trace_table(summary))
    print_lines(summary["notes"])


def _print_scrub(summary: Summary) -> None:
    from tcrjax import models

    print_lines(summary["headlines"])
    print_lines(summary["warnings"], "Warning: ")
    _print_edit(summary, models.effects_table(summary), models.layers_table(summary))


def _print_steer(summary: Summary) -> None:
    from tcrjax import models

    print_lines(summary["headlines"])
    _print_edit(summary, models.outcomes_table(summary), models.kept_table(summary))


def _print_edit(summary: Summary, *tables: Any) -> None:
    for table in tables:
        if table.rows:
            print_table(table)
    folded = summary["folded"]
    print_lines([*summary["notes"], *([f"The edited model is {folded}"] if folded else [])])


def _read_texts(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table of texts and labels.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="A Hugging Face model or a folder.")],
    text: Annotated[
        str, typer.Option(metavar="NAME", help="The column of texts, lists of words or chats.")
    ] = "text",
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="An encoder-decoder's column of answers.")
    ] = None,
    source: option.Source = None,
    labels: option.Labels = None,
    on: option.On = None,
    sites: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Module paths, with commas, if not the default."),
    ] = None,
    missing: option.Missing = option.Gaps.error,
    max_texts: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Fit on a seeded sample of the texts.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=3, help="Cut longer texts. By default 256.")
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Texts at a time.")] = 16,
    seed: option.Seed = 0,
    **own: Any,
) -> Any:
    from tcrjax import data, workflows

    concepts = own.get("concepts") or own["concept"]
    columns = text, concepts, source, missing == "skip", option.comma_list(sites) or None
    sizes = max_texts, max_tokens, batch_size, seed
    table = data.read_table(file, labels or (), on, missing == "skip")
    data.check_order(table, ())
    return workflows.Texts(table, model, *columns, *sizes, target)


@job(_print_trace, read=_read_texts)
def trace(
    inputs: Any,
    progress: option.Progress,
    concepts: Concepts,
    out: option.Out = Path("tcrjax-trace"),
    pooling: Annotated[
        Pooling | None,
        typer.Option(
            case_sensitive=False,
            help="How a text's tokens become one row. By default mean, or none if words have "
            "labels.",
        ),
    ] = None,
) -> Summary:
    """Show where a model forms each concept, layer by layer. Needs the 'embed' extra."""
    from tcrjax import workflows

    return workflows.trace(inputs, out, pooling and pooling.value, progress)


@job(_print_scrub, read=_read_texts)
def scrub(
    inputs: Any,
    progress: option.Progress,
    concept: Concepts,
    out: option.Out = Path("tcrjax-scrub"),
    split: option.Split = None,
    method: Annotated[Method, typer.Option(case_sensitive=False)] = Method.leace,
    settings: option.Set = None,
    held_out: Annotated[
        int, typer.Option(metavar="N", min=1, help="Measure on at most so many test texts.")
    ] = 2000,
    layers: Annotated[
        bool, typer.Option("--layers/--no-layers", help="Also erase at each layer alone.")
    ] = True,
    limit: option.Limit = 0.1,
) -> Summary:
    """Erase a concept inside a model, and write the edited model. Needs the 'embed' extra."""
    from tcrjax import workflows

    how = method.value, option.parse_settings(settings), split, held_out, layers, limit
    return workflows.scrub(inputs, out, *how, progress)


@job(_print_steer, read=_read_texts)
def steer(
    inputs: Any,
    progress: option.Progress,
    concept: Annotated[
        list[str], typer.Option(metavar="NAME", help="The column of each text's class.")
    ],
    toward: Annotated[str, typer.Option(metavar="CLASS", help="The class to move toward.")],
    max_kl: Annotated[
        float,
        typer.Option(metavar="X", help="The most KL divergence for each token of ordinary text."),
    ] = 0.15,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help="Columns of concepts that must not move."),
    ] = None,
    plain: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A table of ordinary text, in the column of --text. By default the model's own.",
        ),
    ] = None,
    out: option.Out = Path("tcrjax-steer"),
    split: option.Split = None,
    method: Annotated[Steered, typer.Option(case_sensitive=False)] = Steered.trained,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Steps of training.")] = 32,
    held_out: Annotated[
        int, typer.Option(metavar="N", min=1, help="Measure on at most so many test texts.")
    ] = 64,
) -> Summary:
    """Turn a concept in what a language model writes, within a budget. Needs the 'embed' extra."""
    from tcrjax import data, workflows

    ordinary = data.read_table(plain) if plain else None
    how = toward, max_kl, option.comma_list(keep), ordinary, method.value, steps, split, held_out
    return workflows.steer(inputs, out, *how, progress)
