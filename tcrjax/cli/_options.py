"""Arguments that several commands share."""

import ast
import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Progress = Callable[[str, int, int], None]


class Gaps(enum.StrEnum):
    error = enum.auto()
    skip = enum.auto()


File = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        help="Rows as .npz, .npy, .safetensors, .parquet, .arrow, .csv, .tsv, .jsonl or .h5ad.",
    ),
]
Eraser = Annotated[Path, typer.Argument(metavar="ERASER", help="A saved eraser, or its folder.")]
Labels = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="A file of more columns for the same rows, in order or by --on. May be repeated.",
    ),
]
Missing = Annotated[
    Gaps, typer.Option(case_sensitive=False, help="Refuse a missing label, or skip and count it.")
]
Given = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Consider only what goes beyond this column, often the task."
    ),
]
Concept = Annotated[
    list[str],
    typer.Option(
        metavar="NAME",
        help="The concept's column, or several with commas. NAME:classes or NAME:continuous says "
        "how to read it.",
    ),
]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="The column of the task to keep.")]
Features = Annotated[
    str,
    typer.Option(
        metavar="A,B,...",
        help="The features' columns or patterns, such as 'f_*'. Text is encoded, and so is "
        "NAME:classes. A table with no column 'features' gives all that are not labels.",
    ),
]
Drop = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B,...", help="Columns or patterns that are not features."),
]
On = Annotated[
    str | None,
    typer.Option(
        metavar="KEY", help="Match the rows of the files by this column, not by position."
    ),
]
Copies = Annotated[
    bool | None,
    typer.Option(
        "--copies/--no-copies",
        help="Whether equal rows are one person. By default attackers may meet a row again.",
    ),
]
Split = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The column of train, val and test, or a file such as erase's split.csv. By default "
        "the column 'split'. Without one, a command that fits draws its own.",
    ),
]
Source = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A column whose rows stay on one side of every split."),
]
Pairs = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="A column of ids that rows with the same meaning share, for recall."
    ),
]
Intersect = Annotated[
    bool, typer.Option("--intersect", help="Treat each combination of the concepts as a class.")
]
Seed = Annotated[int, typer.Option(metavar="N", min=0, max=2**31 - 1, help="The random seed.")]
Limit = Annotated[
    float,
    typer.Option(
        "--max-leakage",
        metavar="X",
        help="The most leakage to accept, as a fraction.",
    ),
]
Pca = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="First reduce to N principal components.")
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Fix a method's setting, such as steps=400 or inlp.rounds=10. May be repeated.",
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
OutFile = Annotated[
    Path,
    typer.Option(
        metavar="FILE", help="The .npy, .parquet, .csv or .tsv to write, or from an .h5ad another."
    ),
]
AcceptLeakage = Annotated[
    bool, typer.Option("--accept-leakage", help="Use an eraser even though it missed its budget.")
]
Unseen = Annotated[
    bool, typer.Option("--unseen", help="The eraser saw none of these rows, so all are scored.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace earlier output. An input is never replaced.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def comma_list(texts: list[str] | None) -> list[str]:
    return [part.strip() for text in texts or [] for part in text.split(",") if part.strip()]


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    settings = {}
    for pair in pairs or []:
        name, _, text = (part.strip() for part in pair.partition("="))
        if not text:
            raise ValueError(f"--set {pair}: write it as NAME=VALUE, such as steps=400.")
        try:
            settings[name] = ast.literal_eval(text.capitalize())  # so that "false" is False
        except (ValueError, SyntaxError):
            settings[name] = text
    return settings
