from pathlib import Path

from . import _options as option
from ._erase import print_erasure
from ._printing import progress_bar

ABOUT = (
    "The stripes are planted: they agree with the digit's parity in 90% of train rows and half "
    "of the rest. The network sees the parity labels, so part of the gain may be it learning them."
)


def demo(
    out: option.Out = Path("tcrjax-demo"), seed: option.Seed = 0, json: option.Json = False
) -> None:
    """Erase a planted background from handwritten digits. Needs no download."""
    with progress_bar() as progress:
        from tcrjax import data, workflows

        workflows.refuse_other_output(out, "erase")
        digits = data.striped_digits()
        columns = workflows.Columns(["stripes"], task="parity")
        rows = workflows.load_dataset(data.Table("striped digits", digits), columns, seed)
        summary = workflows.erase(rows.noting(ABOUT), None, workflows.Options(seed), out, progress)
        data.write_files({out / "digits.npz": data.as_npz(digits)})
    print_erasure(summary, out, json)
