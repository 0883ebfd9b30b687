"""The picture and the page of what steering does to a model."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.core import Grid
from tcrjax.models import EDITS, kept_table, outcomes_table

from ._page import AFTER, BEFORE, INK, drawing, label, new_figure, render


def steering_figure(summary: dict[str, Any], panel: Any = None) -> Figure:
    """Each edit's effect and repetition against its KL, with negative strengths on the left."""
    figure, outcomes = new_figure(9, 3.4, panel), summary["outcomes"]
    effect, repetition = figure.subplots(1, 2)
    name = next(iter(outcomes[0]["effects"]))
    for (edit, title), color in zip(EDITS.items(), (AFTER, INK, BEFORE), strict=True):
        curve = [own for own in outcomes if own["edit"] in (edit, "unedited")]
        curve.sort(key=lambda own: own["strength"])
        kls = [np.sign(own["strength"]) * own["kl"] for own in curve]
        values, errors = ([own[part][name] for own in curve] for part in ("effects", "errors"))
        effect.errorbar(kls, values, errors, fmt="-o", markersize=3, color=color, label=title)
        distinct = np.array([own["distinct"] for own in curve], float)
        repetition.plot(kls, distinct, "-o", markersize=3, color=color)
    effect.set(title=f"Effect on {label(name)}", ylabel="Gain in log-likelihood (nats)")
    repetition.set(title="Repetition", ylabel="Share of distinct bigrams")
    effect.legend()
    for axes in (effect, repetition):
        axes.set_xlabel("KL divergence (nats), steering away on the left")
        axes.xaxis.set_major_formatter(lambda value, _: f"{abs(value):.3g}")
    return figure


@drawing()
def steer_page(summary: dict[str, Any]) -> str:
    def samples(wanted: Any) -> Grid:
        outcomes = summary["outcomes"]
        shown = [index for index, own in enumerate(outcomes) if wanted(own)]
        columns = summary["openings"], *(outcomes[index]["samples"] for index in shown)
        rows = [list(row) for row in zip(*columns, strict=True)]
        return Grid(["Opening", *(table.rows[index][0] for index in shown)], rows)

    table = outcomes_table(summary)
    return render(
        "steer.html",
        summary=summary,
        figure=steering_figure(summary),
        outcomes=table,
        kept=kept_table(summary),
        samples={
            "At each strength": samples(lambda own: own["edit"] in ("unedited", "steered")),
            "Beside the controls": samples(lambda own: own["strength"] in (0, 1)),
        },
    )
