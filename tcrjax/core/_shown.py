"""Results that print their own text, and that `report` draws."""

import importlib
import itertools
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np

from ._compile import Status, is_traced
from ._text import Grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_MEMBERS = 3


class Shown(eqx.Module):
    """A result that prints and plots, alone or in a stack. Traced, it prints its shapes.

    A subclass defines `_text`, and may define `_drawn()` to name a result to plot in its place.
    """

    # A field, and its number of axes unless results are stacked. Without it there are no stacks.
    _unstacked: ClassVar[tuple[str, int]] = ("status", 0)

    def _text(self) -> list[str | Grid]:
        """The lines and tables of one concrete result, less its status and warnings."""
        raise NotImplementedError

    def _members(self) -> tuple[str, dict[str, Self]]:
        """A stack's heading and its first members, by position. No members if it is traced."""
        name, axes = self._unstacked
        field = getattr(self, name, np.zeros(()))
        if is_traced(self) or not eqx.is_array(field):
            return "", {}
        if not (shape := field.shape[: field.ndim - axes]):
            return "", {"": self}

        def member(at: tuple[int, ...]) -> Any:
            # A leaf with fewer axes is broadcast, as an envelope's `expected` may be.
            return jax.tree.map(
                lambda leaf: leaf[at[-leaf.ndim :]] if np.ndim(leaf) else leaf, self
            )

        first = itertools.islice(np.ndindex(shape), MOST_MEMBERS)
        which = f", of which the first {MOST_MEMBERS}" if np.prod(shape) > MOST_MEMBERS else ""
        heading = f"A stack of {' × '.join(map(str, shape))}{which}"
        return heading, {str(list(at)): member(at) for at in first}

    def __repr__(self) -> str:
        heading, members = self._members()
        lines: list[str | Grid] = [heading] if heading else []
        for position, one in members.items():
            lines += ["", position, *one._text()] if heading else one._text()
            if code := int(np.max(getattr(one, "status", 0))):
                lines.append(f"Status: {Status(code).name}")
            lines += [f"Warning: {text}" for text in getattr(one, "warnings", ())]
        return "\n".join(map(str, lines)) or eqx.tree_pformat(self)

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


def _report() -> Any:
    # By name, since it lies below. Matplotlib loads only if a result is drawn.
    return importlib.import_module("tcrjax.report")
