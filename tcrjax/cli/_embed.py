import enum
from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import Summary, job
from ._printing import print_rows_written


class Pooling(enum.StrEnum):
    mean = enum.auto()
    cls = enum.auto()
    last = enum.auto()


Pool = Annotated[
    Pooling | None, typer.Option(case_sensitive=False, help="By default as the model prescribes.")
]
Normalize = Annotated[
    bool | None,
    typer.Option(
        "--normalize/--no-normalize",
        help="Scale rows to length 1. By default as the model prescribes.",
    ),
]
MaxTokens = Annotated[int | None, typer.Option(metavar="N", min=3, help="Cut longer texts.")]
Prefix = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT",
        help="Put before each text, as 'query: ' for E5. By default the model's own prompt.",
    ),
]


@job(print_rows_written)
def embed(
    progress: option.Progress,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, or a folder of images.")
    ],
    out: option.OutFile,
    text: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of texts. By default 'text'.")
    ] = None,
    images: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A column of image paths, from the table's folder."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A Hugging Face model or a folder. By default "
            "sentence-transformers/all-MiniLM-L6-v2 for text and facebook/dinov2-small for images.",
        ),
    ] = None,
    pooling: Pool = None,
    normalize: Normalize = None,
    max_tokens: MaxTokens = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Rows at a time.")] = 32,
    prefix: Prefix = None,
) -> Summary:
    """Turn texts or images into features. Needs the 'embed' extra."""
    from tcrjax import erasers, workflows

    asked = erasers.Recipe(model or "", pooling, normalize, max_tokens, prefix)
    return workflows.embed(source, text, images, asked, batch_size, out, progress)
