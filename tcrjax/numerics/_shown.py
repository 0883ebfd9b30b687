"""Results that print as text and show a plot in a notebook."""

from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import equinox as eqx

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _report() -> ModuleType:
    # The one import against the order of the layers. Matplotlib loads only if a result is shown.
    from tcrjax import report

    return report


class Shown(eqx.Module):
    """A result that `report` can show. Traced or stacked by `vmap`, it prints its shapes."""

    # A field, and its number of axes unless results are stacked.
    _unstacked: ClassVar[tuple[str, int]] = ("status", 0)

    def __repr__(self) -> str:
        return _report().result_text(self) or eqx.tree_pformat(self)

    def plot(self) -> "Figure":
        """The Matplotlib figure that a notebook shows for this result.

        >>> tcr.describe(features, concept).plot().savefig(tmp_path / "diagram.png")
        """
        return _report().result_figure(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display_png

        print(self)
        if (image := _report().result_png(self)) is not None:
            display_png(image, raw=True)
