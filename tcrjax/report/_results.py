"""The text and plot of each result of the library, for a terminal or a notebook."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

from tcrjax.audit import Attack, Count, Equivariance, ShearSweep
from tcrjax.concepts import TCR, Bands
from tcrjax.editing import Fit
from tcrjax.erasers import Eraser
from tcrjax.evaluation import SPLITS, Evaluation, Scorecard
from tcrjax.numerics import Status, is_traced

from ._audit import (
    attack_figure,
    attack_summary,
    attack_table,
    changes_table,
    coordinates_figure,
    equivariance_summary,
)
from ._audit_verdict import coordinates_verdict
from ._erasure import group_figure, training_figure
from ._page import AFTER, as_png, drawing, label, new_figure
from ._plain import plain
from ._scorecard import leakage_table, scorecard_figure, scorecard_summary, utility_table
from ._sweep import sweep_figure, sweep_table
from ._tables import Grid, percent, settings_text
from ._topology import diagram_figure, overview_figure
from ._verdict import headlines

MOST_PRINTED = 30


class View(NamedTuple):
    parts: list[str | Grid]
    draw: Callable[[], Figure] | None


def result_text(result: Any) -> str | None:
    """`None` unless it is one concrete result."""
    if not _is_single(result):
        return None
    lines = [part if isinstance(part, str) else _aligned(part) for part in _view(result).parts]
    if code := int(np.max(getattr(result, "status", 0))):
        lines.append(f"Status: {Status(code).name}")
    return "\n".join([*lines, *(f"Warning: {text}" for text in getattr(result, "warnings", ()))])


def result_figure(result: Any) -> Figure:
    if not _is_single(result):
        raise ValueError(
            "A traced or stacked result has no plot. Outside `jit`, take one of a stack with "
            "`jax.tree.map(lambda leaf: leaf[0], result)`."
        )
    if (draw := _drawer(result)) is None:
        raise ValueError("This result has nothing to plot. Print it.")
    with drawing():
        return draw()


def result_png(result: Any) -> bytes | None:
    if not _is_single(result) or (draw := _drawer(result)) is None:
        return None
    with drawing():
        return as_png(draw())


def _drawer(result: Any) -> Callable[[], Figure] | None:
    broken = np.any(getattr(result, "status", 0) == Status.NON_FINITE)
    return None if broken else _view(result).draw


def _is_single(result: Any) -> bool:
    name, axes = result._unstacked
    field = getattr(result, name)
    concrete = isinstance(field, jax.Array | np.ndarray) and not is_traced(result)
    return concrete and field.ndim == axes


def _aligned(grid: Grid) -> str:
    rows = [grid.header, *grid.rows[:MOST_PRINTED]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in rows
    ]
    hidden = len(grid.rows) - MOST_PRINTED
    return "\n".join(lines + [f"and {hidden} more"] * (hidden > 0))


def _by_concept(described: TCR, columns: dict[str, Any]) -> Grid:
    cells = [
        [
            f"{value:.4f}" if isinstance(value, float) else value
            for value in np.asarray(own).tolist()
        ]
        for own in columns.values()
    ]
    rows = zip(described.names, *cells, strict=True)
    return Grid(["Concept", *columns], [list(row) for row in rows])


def _unit(described: TCR) -> str:
    return type(described.score).__name__


@functools.singledispatch
def _view(result: Any) -> View:
    raise NotImplementedError(type(result))


@_view.register
def _(described: TCR) -> View:
    found = described.persistence
    elders = ["–" if elder < 0 else described.names[elder] for elder in found.elders.tolist()]
    columns = {"Score": described.scores, "Merges into": elders, "At": found.diagram[:, 0]}
    title = f"TCR by {_unit(described)} and {type(described.interaction).__name__}"
    return View(
        [title, _by_concept(described, columns)],
        lambda: overview_figure(described, _unit(described)),
    )


@_view.register
def _(bands: Bands) -> View:
    described = bands.described
    columns = {"Score": described.scores, "Lower": bands.lower, "Upper": bands.upper}
    columns |= {"Chance": bands.chance, "Clear": np.where(bands.clear, "yes", "no")}  # type: ignore[dict-item]

    def draw() -> Figure:
        figure = diagram_figure({"Points in the band may be noise": described}, _unit(described))
        ends = np.array(figure.axes[0].get_xlim())
        figure.axes[0].fill_between(ends, ends, ends + 2 * float(bands.radius), alpha=0.15)
        return figure

    return View([_by_concept(described, columns), f"Radius: {bands.radius:.4f}"], draw)


@_view.register
def _(fit: Fit) -> View:
    before, after = fit.before, fit.after
    columns = {"Score before": before.scores, "Score after": after.scores}
    columns |= {"Saddle before": before.diagram[:, 0], "Saddle after": after.diagram[:, 0]}
    return View(
        [f"Fit of {_trained(fit.history)}", _by_concept(before, columns)],
        lambda: diagram_figure({"Before": before, "After": after}, _unit(before)),
    )


def _trained(history: Any) -> str:
    history = np.asarray(history)
    return f"{len(history)} steps, with a loss from {history[0]:.3g} to {history[-1]:.3g}"


@_view.register
def _(eraser: Eraser) -> View:
    parts: list[str | Grid] = [f"Eraser {eraser.method}, for features of width {eraser.widths[-1]}"]
    if eraser.settings:
        parts.append(settings_text({name: f"{float(v):g}" for name, v in eraser.settings.items()}))
    if eraser.history is None:
        return View(parts, None)
    return View(parts, lambda: training_figure(np.asarray(eraser.history)))


@_view.register
def _(result: Evaluation) -> View:
    splits = [plain(vars(getattr(result, name))) for name in SPLITS]
    titles = {"accuracy": "Accuracy", "wga": "Worst-group accuracy", "tpr_gap": "TPR gap"}
    figures = {title: [split[name] for split in splits] for name, title in titles.items()}
    for index, name in enumerate(result.concepts):
        title = "Linear leakage" + f" of {name}" * (len(result.concepts) > 1)
        figures[title] = [split["leakages"][index] for split in splits]
    on_test = {"Retained": result.retained}
    if result.fresh is not None:
        titled = "Fresh linear leakage", "Fresh nonlinear leakage", "What guessing can reach"
        on_test |= dict(zip(titled, result.fresh, strict=True))
    figures |= {title: [None, None, plain(value)] for title, value in on_test.items()}
    rows = [[title, *map(percent, own)] for title, own in figures.items() if set(own) != {None}]
    has_groups = splits[-1]["wga"] is not None
    return View(
        [Grid(["", "Train", "Validation", "Test"], rows)],
        functools.partial(_groups_figure, result) if has_groups else None,
    )


@_view.register
def _(result: Scorecard) -> View:
    card = scorecard_summary(result)
    lines = headlines(card, "the task" if result.conditional else None, None)
    utility = utility_table(card)
    # A line for each head is narrower than a column for each.
    heads, *figures = map(list, zip(utility.header, *utility.rows[:2], strict=True))
    tables = [leakage_table(card), Grid(heads, figures)]
    parts = [part for table in tables if table.rows for part in ("", table)]
    return View([*lines, *parts], lambda: scorecard_figure(card))


def _groups_figure(result: Evaluation) -> Figure:
    names = [
        label(" / ".join(map(str, (task, *group))))
        for task in result.task_classes
        for group in result.concept_groups
    ]
    test = result.test
    return group_figure(
        names, test.group_accuracy.reshape(1, -1), test.group_intervals.reshape(1, -1, 2)
    )


@_view.register
def _(attack: Attack) -> View:
    summary = attack_summary(attack)
    parts: list[str | Grid] = [attack_table({"attack": summary})]
    if attack.envelope is not None:
        parts.append(f"With the eraser, the AUROC is {attack.verdict} the last range.")
    parts.append("Whether the concept is gone is for `tcr.scorecard` to say.")
    return View(parts, lambda: attack_figure(summary))


@_view.register
def _(result: Equivariance) -> View:
    summary = equivariance_summary(result)
    return View(
        [coordinates_verdict(summary, "the eraser"), changes_table(summary)],
        lambda: coordinates_figure(summary),
    )


@_view.register
def _(swept: ShearSweep) -> View:
    summary = plain({name: value for name, value in vars(swept).items() if name != "procedure"})
    if swept.shears is None:
        summary |= {"maps": "matrices", "shears": list(range(len(swept.counts)))}
    return View([sweep_table(summary), swept.statement], lambda: sweep_figure(summary))


@_view.register
def _(counted: Count) -> View:
    def draw() -> Figure:
        figure = new_figure(6, 2.6)
        axes, scores = figure.subplots(), np.asarray(counted.r2)[: int(counted.count) + 1]
        axes.plot(scores, "o-", color=AFTER)
        axes.set(xticks=range(len(scores)), xlabel="Erasures", ylabel="R² of the next probe")
        return figure

    return View([str(counted)], draw if np.isfinite(counted.r2[0]) else None)
