import enum
from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._embed import MaxTokens, Normalize, Pool, Prefix
from ._job import Summary, job
from ._printing import print_lines


class Format(enum.StrEnum):
    onnx = enum.auto()
    torch = enum.auto()
    sentence_transformers = "sentence-transformers"
    gguf = enum.auto()


@job(lambda summary: print_lines([*summary["notes"], f"Wrote {summary['out']}"]))
def export(
    eraser: option.Eraser,
    to: Annotated[Format, typer.Option(case_sensitive=False, help="What is to run it.")],
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="The file to write, or the model's folder.")
    ],
    accept_leakage: option.AcceptLeakage = False,
    with_secret: Annotated[
        bool,
        typer.Option(
            "--with-secret", help="Export noise too, which whoever has the file can take off."
        ),
    ] = False,
    sample: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Rows that fitted the eraser, to try the export on. If `tcrjax embed` did not "
            "write them, sentence-transformers needs this, with their texts.",
        ),
    ] = None,
    labels: option.Labels = None,
    features: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="By default, the columns of the fit.")
    ] = None,
    text: Annotated[str, typer.Option(metavar="NAME", help="The sample's texts.")] = "text",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The encoder, if it has moved or `tcrjax embed` did not write the rows. For such "
            "rows, the next options say how it was run.",
        ),
    ] = None,
    pooling: Pool = None,
    normalize: Normalize = None,
    max_tokens: MaxTokens = None,
    prefix: Prefix = None,
    strength: Annotated[
        float | None, typer.Option(metavar="X", help="For gguf, scales the steering. By default 1.")
    ] = None,
) -> Summary:
    """Write an edit that runs without tcrjax. Needs the 'embed' and 'export' extras."""
    from tcrjax import data, erasers, workflows

    asked = erasers.Recipe(model or "", pooling, normalize, max_tokens, prefix)
    rows = data.read_table(sample, labels or ()) if sample else None
    return workflows.export(
        eraser, to.value, asked, rows, features, text, out, accept_leakage, with_secret, strength
    )
