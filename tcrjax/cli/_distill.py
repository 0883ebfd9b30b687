from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import Summary, job
from ._printing import print_lines, print_table


def _show(summary: Summary) -> None:
    from tcrjax import report

    print_lines([*summary["notes"], "Test images, in percent, as mean ± standard deviation:"])
    print_table(report.distill_table(summary))
    if (gains := report.gains_table(summary)).rows:
        print_lines(["TCR's recoverability less the best baseline's, by number of concepts:"])
        print_table(gains)
    print_lines(summary["warnings"], "Warning: ")


def _failure(summary: Summary) -> str | None:
    finished = any(row["runs"] for row in summary["table"])
    return None if finished else "Every student diverged. Lower learning_rate with --set."


@job(_show, _failure)
def distill(
    progress: option.Progress,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="An .npz of train_images, train_labels, test_images and test_labels, or "
            "cifar-100-binary.tar.gz.",
        ),
    ],
    preset: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="small, for a CPU; paper or paper-shufflenet, for an accelerator.",
        ),
    ] = "small",
    methods: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B,...",
            help="Of student, kd, fitnet, spkd, topkd and tcr. By default all.",
        ),
    ] = None,
    teacher: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A PyTorch checkpoint, or an earlier run's .safetensors. By default one is "
            "trained.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Students of each method.")] = 1,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Change the preset, as in epochs=30, concepts=5,20 or tcr_beta=1,4,16, of which "
            "the best on validation rows is used. May be repeated.",
        ),
    ] = None,
    out: option.Out = Path("tcrjax-distill"),
    seed: option.Seed = 0,
) -> Summary:
    """Distil an image classifier by TCR and by baselines. Run it again to resume."""
    from tcrjax import data, workflows

    how = preset, option.parse_settings(settings), option.comma_list(methods)
    return workflows.distill(
        data.read_images(file), *how, range(seed, seed + seeds), teacher, out, progress
    )
