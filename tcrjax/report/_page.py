"""Fill an HTML template, with figures embedded so that the page is one file."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

import tcrjax
from tcrjax.core import percent

BEFORE, AFTER, INK = "#9aa5b1", "#1f6fb2", "#1f2933"
LONGEST_LABEL = 28

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "font.size": 9.5,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser has the fonts for labels in any script
    "svg.hashsalt": "tcrjax",
    "text.parse_math": False,  # a label with dollar signs is text
}


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """The style in which every figure must be both made and saved."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def new_figure(width: float, height: float, panel: Any = None) -> Figure:
    """A figure of that size, or else the `panel` of a stack's figure, which grows to hold it."""
    if panel is None:
        return Figure(figsize=(width, height), layout="constrained")
    panel.figure.set_size_inches(width, (height + 0.4) * len(panel.figure.subfigs))
    return panel


def label(text: Any) -> str:
    """A user's name, short and printable enough for a plot."""
    shown = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return shown if len(shown) <= LONGEST_LABEL else shown[: LONGEST_LABEL - 1] + "…"


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def _embedded(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def render(template: str, **values: Any) -> str:
    """A page from `templates/`. Call it inside `drawing`; all text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tcrjax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(embedded=_embedded, percent=percent)
    return environment.get_template(template).render(version=tcrjax.__version__, **values)
