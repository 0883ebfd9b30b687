"""The result of `compare`, and its tables."""

from typing import Any

from tcrjax.core import Grid, Shown, percent

PAPER_FIGURES = {
    "wga": "Worst group",
    "accuracy": "Accuracy",
    "tpr_gap": "TPR gap",
    "leakage": "Linear leak",
    "conditional_leakage": "Given task",
    "mlp_leakage": "MLP leak",
    "cka": "CKA",
}
CARD_FIGURES = {
    "fresh_nonlinear": "Leakage",
    "retained": "Retained",
    "neighbours": "Neighbours kept",
    "recall": "Recall of pairs",
    "accuracy": "Accuracy",
    "wga": "Worst group",
    "balanced_wga": "With a balanced head",
}


class Comparison(Shown):
    """The result of `compare`, in plain values: `pandas.DataFrame(found.table)` has every figure.

    Attributes:
        table: for the unedited features and each method, its worst verdict, and the mean and
            deviation of each figure over seeds. "fresh_nonlinear" is the scorecard's leakage.
        runs: each method and seed, with its settings and its whole scorecard, or its "error".
        rows: the number in each split.

    >>> found = tcr.compare(["leace"], features, concept, split=split)
    >>> [(row["method"], row["verdict"]) for row in found.table]  # from 50 test rows
    [('unedited', 'not removed'), ('leace', 'not measurable')]
    """

    table: list[dict[str, Any]]
    runs: list[dict[str, Any]]
    rows: dict[str, int]
    notes: list[str]
    warnings: list[str]

    def _text(self) -> list[str | Grid]:
        return [verdicts_table(vars(self)), *self.notes]


def _means(summary: dict[str, Any], titles: dict[str, str]) -> Grid:
    """Test figures in percent: the mean over seeds, and the standard deviation."""

    def cell(row: dict[str, Any], name: str) -> str:
        spread = row[f"{name}_sd"]
        return percent(row[name], "") + ("" if spread is None else f" ±{100 * spread:.1f}")

    shown = [name for name in titles if summary["table"][0].get(name) is not None]
    if "wga" in shown and "neighbours" in shown:  # they are the utility only without a task
        shown.remove("neighbours")
    rows = [[cell(row, name) for name in shown] for row in summary["table"]]
    return Grid([titles[name] for name in shown], rows)


def verdicts_table(summary: dict[str, Any]) -> Grid:
    header, figures = _means(summary, CARD_FIGURES)
    rows = [
        [row["method"], row["verdict"] or "failed", *own]
        for row, own in zip(summary["table"], figures, strict=True)
    ]
    return Grid(["Method", "Verdict", *header], rows)


def comparison_table(summary: dict[str, Any]) -> Grid:
    def cells(row: dict[str, Any], figures: list[str]) -> list[str]:
        feasible = "–" if row["feasible"] is None else f"{row['feasible']}/{row['runs']}"
        status = [feasible] if row["runs"] else []
        if row["failed"]:
            status.append(f"{row['failed']} failed")
        seconds = "–" if row["seconds"] is None else f"{row['seconds']:.2f}"
        return [row["method"], ", ".join(status), *figures, seconds]

    header, figures = _means(summary, PAPER_FIGURES)
    rows = list(map(cells, summary["table"], figures))
    return Grid(["Method", "Feasible", *header, "Fit (s)"], rows)
