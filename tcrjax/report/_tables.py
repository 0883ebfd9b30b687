"""Tables as rows of text, which the terminal and the HTML reports both show."""

from typing import Any

from tcrjax.core import Grid, percent, settings_text
from tcrjax.wording import ranged


def _with_interval(metrics: dict[str, Any], name: str) -> str:
    low, high = metrics[f"{name}_interval"]
    estimate = {"value": metrics[name], "low": low, "high": high}
    return percent(metrics[name]) if low is None else ranged(estimate)


def before_and_after(summary: dict[str, Any]) -> Grid:
    def column(card: dict[str, Any]) -> dict[str, str]:
        test = card["test"]
        each = test["leakages"] if len(test["leakages"]) > 1 else {}
        return {
            "The paper's WGA": _with_interval(test, "wga"),
            "Accuracy": _with_interval(test, "accuracy"),
            "Majority baseline": percent(summary["scorecard"]["majority"]),
            "True-positive-rate gap": percent(card["tpr_gap"]),
            "Linear leakage, train rows": percent(card["train"]["leakage"]),
            "Linear leakage, validation rows": percent(card["val"]["leakage"]),
            "Linear leakage": _with_interval(test, "leakage"),
            **{f"Linear leakage of {name}": percent(value) for name, value in each.items()},
            "Linear leakage given the task": percent(card["conditional_leakage"]),
            "MLP leakage": percent(card["mlp_leakage"]),
            "Similarity to the input (CKA)": percent(card["cka"]),
        }

    before, after = column(summary["before"]), column(summary["after"])
    rows = [
        [name, before[name], after[name]] for name in before if {before[name], after[name]} != {"–"}
    ]
    return Grid(["On test rows (95% interval)", "Before", "After"], rows)


def groups_table(summary: dict[str, Any], cards: dict[str, dict[str, Any]]) -> Grid:
    """Each group's rows by split, and its test accuracy in each of the named scorecards."""
    first = next(iter(cards.values()))
    shown = cards if summary["task"] else {}
    rows = [
        [group["name"]]
        + [str(first[split]["groups"][index]["count"]) for split in ("train", "val", "test")]
        + [percent(card["test"]["groups"][index]["accuracy"]) for card in shown.values()]
        for index, group in enumerate(first["test"]["groups"])
    ]
    title = " / ".join(filter(None, [summary["task"], *summary["concepts"]]))
    return Grid([f"Group ({title})", "Train rows", "Validation rows", "Test rows", *shown], rows)


def candidates_table(summary: dict[str, Any]) -> Grid:
    titles = {"train_leakage": "Train leakage", "val_leakage": "Val. leakage"}
    if summary["auto"]:
        titles = {"val_leakage": "Val. leakage", "expected_leakage": "Expected leakage"}
        titles["val_retained"] = "Val. retained"
    titles |= {"val_accuracy": "Val. accuracy", "val_wga": "Val. WGA"}
    if summary["auto"]:
        titles["val_wga"] = "Val. worst group"
    rows = [
        [candidate_name(tried) + " (chosen)" * tried["chosen"]]
        + [percent(tried[name]) for name in titles]
        for tried in summary["candidates"]
    ]
    return Grid(["Settings", *titles.values()], rows)


def candidate_name(tried: dict[str, Any]) -> str:
    return ": ".join(filter(None, [tried["method"], settings_text(tried["settings"])]))


def description_table(summary: dict[str, Any]) -> Grid:
    """It leads with the R² that noise does not inflate, and adds any other score."""
    units = list(dict.fromkeys([summary["r_squared_unit"], summary["unit"]]))
    names = "concepts", "classes", "r_squared", "diagram", "merges_into"
    columns, rows = (summary[name] for name in names), []
    for name, classes, fair, (saddle, score), elder in zip(*columns, strict=True):
        scores = ["too few rows" if fair is None else f"{fair:.4f}", f"{score:.4f}"][: len(units)]
        merge = [elder, f"{saddle:.4f}"] if elder is not None else ["–", "–"]
        rows.append([name, f"{len(classes)} classes" if classes else "continuous", *scores, *merge])
    titles = [f"Score ({unit})" for unit in units]
    return Grid(["Concept", "Read as", *titles, "Merges into", "At"], rows)
