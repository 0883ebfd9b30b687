"""The commands that work inside a pretrained model."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import Summary, job
from ._printing import print_lines, print_table

Table = Annotated[Path, typer.Argument(metavar="FILE", help="A table of texts and their labels.")]
Model = Annotated[str, typer.Option(metavar="NAME", help="A Hugging Face model or a folder.")]
Text = Annotated[
    str, typer.Option(metavar="NAME", help="The column of texts, of lists of words or of chats.")
]
Target = Annotated[
    str | None, typer.Option(metavar="NAME", help="For an encoder-decoder, the column of answers.")
]
Concepts = Annotated[
    list[str],
    typer.Option(
        metavar="NAME",
        help="A column with a label for each text, or a list of one for each word. Several take "
        "commas.",
    ),
]
Sites = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Module paths, with commas, if not the default."),
]
MaxTexts = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Fit on a seeded sample of the texts.")
]
MaxTokens = Annotated[
    int | None, typer.Option(metavar="N", min=3, help="Cut longer texts. By default 256.")
]
BatchSize = Annotated[int, typer.Option(metavar="N", min=1, help="Texts at a time.")]


class Method(enum.StrEnum):
    leace = enum.auto()
    sal = enum.auto()


def _print_trace(summary: Summary) -> None:
    from tcrjax import models

    print_lines([*summary["headlines"], "", f"{summary['title']}:"])
    print_table(models.trace_table(summary))
    print_lines(summary["notes"])


def _print_scrub(summary: Summary) -> None:
    from tcrjax import models

    print_lines(summary["headlines"])
    print_lines(summary["warnings"], "Warning: ")
    for table in (models.effects_table(summary), models.layers_table(summary)):
        if table.rows:
            print_table(table)
    folded = summary["folded"]
    print_lines([*summary["notes"], *([f"The edited model is {folded}"] if folded else [])])


@job(_print_trace)
def trace(
    progress: option.Progress,
    file: Table,
    model: Model,
    concepts: Concepts,
    text: Text = "text",
    target: Target = None,
    out: option.Out = Path("tcrjax-trace"),
    source: option.Source = None,
    sites: Sites = None,
    missing: option.Missing = option.Gaps.error,
    max_texts: MaxTexts = None,
    max_tokens: MaxTokens = None,
    batch_size: BatchSize = 16,
    seed: option.Seed = 0,
) -> Summary:
    """Show where a model forms each concept, layer by layer. Needs the 'embed' extra."""
    from tcrjax import data, workflows

    columns = text, concepts, source, missing == "skip", option.comma_list(sites) or None
    sizes = max_texts, max_tokens, batch_size, seed
    given = workflows.Texts(data.read_table(file), model, *columns, *sizes, target)
    return workflows.trace(given, out, progress)


@job(_print_scrub)
def scrub(
    progress: option.Progress,
    file: Table,
    model: Model,
    concept: Concepts,
    text: Text = "text",
    target: Target = None,
    out: option.Out = Path("tcrjax-scrub"),
    split: option.Split = None,
    source: option.Source = None,
    sites: Sites = None,
    method: Annotated[Method, typer.Option(case_sensitive=False)] = Method.leace,
    settings: option.Set = None,
    missing: option.Missing = option.Gaps.error,
    max_texts: MaxTexts = None,
    held_out: Annotated[
        int, typer.Option(metavar="N", min=1, help="Measure on at most so many test texts.")
    ] = 2000,
    layers: Annotated[
        bool, typer.Option("--layers/--no-layers", help="Also erase at each layer alone.")
    ] = True,
    max_tokens: MaxTokens = None,
    batch_size: BatchSize = 16,
    limit: option.Limit = 0.1,
    seed: option.Seed = 0,
) -> Summary:
    """Erase a concept inside a model, and write the edited model. Needs the 'embed' extra."""
    from tcrjax import data, workflows

    columns = text, concept, source, missing == "skip", option.comma_list(sites) or None
    sizes = max_texts, max_tokens, batch_size, seed
    given = workflows.Texts(data.read_table(file), model, *columns, *sizes, target)
    fixed = option.parse_settings(settings)
    return workflows.scrub(
        given, out, method.value, fixed, split, held_out, layers, limit, progress
    )
