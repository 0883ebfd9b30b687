from pathlib import Path

from . import _options as option
from ._erase import missed_budget
from ._job import Summary, job
from ._printing import print_headlines

ABOUT = (
    "The stripes are planted: they agree with the digit's parity in 90% of train rows and half "
    "of the rest. Each digit has several rows, all in one split, with stripes of their own."
)
COPIES = 12  # a verdict needs more held-out rows than there are digits
SHIFTED = 0.25


@job(print_headlines, missed=missed_budget)
def demo(
    progress: option.Progress, out: option.Out = Path("tcrjax-demo"), seed: option.Seed = 0
) -> Summary:
    """Erase a planted background from handwritten digits. Needs no download."""
    import numpy as np

    from tcrjax import core, data, workflows

    digits = data.striped_digits(copies=COPIES, shifted=SHIFTED)
    columns = workflows.Columns(["stripes"], task="parity", source="image")
    rows = workflows.load_dataset(data.Table(str(out / "digits.npz"), digits), columns, seed)
    summary = workflows.erase(
        rows.with_notes(ABOUT), "auto", workflows.Options(seed), out, progress
    )
    with core.staging(out, str(out)) as staged:
        np.savez(staged / "digits.npz", allow_pickle=False, **digits)
    return summary
