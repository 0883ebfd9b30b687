"""Say in plain words what an erasure did and did not do."""

from typing import Any

from ._tables import percent

NOTABLE_LOSS = 0.05  # of accuracy, overall and on the worst group
NOT_FAIRNESS = (
    "Erasure alone does not make a model fair. It hides one labelled concept from some probes; "
    "proxies for it, biased labels and the way decisions are used are all still there. Check the "
    "model that you train on these features, group by group."
)


def erasure_verdict(summary: dict[str, Any]) -> list[str]:
    before, after, limit = summary["before"], summary["after"], summary["leakage_limit"]
    concept = " and ".join(repr(name) for name in summary["concepts"])

    def change(name: str) -> str:
        return f"from {percent(before[name])} to {percent(after[name])}"

    def leaks(card: dict[str, Any], name: str) -> bool:
        return (card[name] or 0) > limit

    if summary["given"]:
        linear = (
            f"Removed on the train rows: what a linear probe reads of {concept} beyond "
            f"{summary['given']!r}. What that label itself implies of it stays, so plain linear "
            f"leakage need not vanish; on test rows it went {change('leakage')}."
        )
    elif not summary["feasible"]:
        linear = (
            f"Not removed: no setting brought the linear leakage of {concept} under {limit:.0%} on "
            f"both train and validation rows. The least leaky was kept; on test rows it went "
            f"{change('leakage')}."
        )
    elif after["leakage"] is None:
        linear = f"Not measured: the test rows hold only one value of {concept}."
    elif leaks(after, "leakage"):
        linear = (
            f"Partly removed: the linear leakage of {concept} is under {limit:.0%} on the rows "
            f"used to fit and choose, but on test rows it went {change('leakage')}."
        )
    else:
        linear = (
            f"Removed: a linear probe trained on the eraser's own rows cannot read {concept}. "
            f"Its leakage on test rows went {change('leakage')}, where 0 is chance."
        ) + ("" if leaks(before, "leakage") else " It read little to begin with.")
    lines = [linear]

    if summary["given"]:
        lines.append(
            "Probes trained on the eraser's own rows cannot judge this method: linear leakage "
            "given that label is 0 by construction, and a network can read the concept through "
            "the label. Go by the fresh attacker."
        )
    else:
        if leaks(after, "mlp_leakage"):
            lines.append(
                f"Not removed: a small neural network still reads {concept}. Its leakage went "
                f"{change('mlp_leakage')}, so a nonlinear model of these features can still use it."
            )
        elif after["mlp_leakage"] is not None:
            lines.append(
                f"A small neural network found little: its leakage went {change('mlp_leakage')}. "
                "A stronger probe, or one trained on other rows, may find more."
            )
        if leaks(after, "conditional_leakage"):
            lines.append(
                f"Not removed: among rows of the same {summary['task']!r}, a linear probe still "
                f"reads {concept}. That leakage went {change('conditional_leakage')}."
            )
    among = f" among rows of the same {summary['within']!r}" if summary["within"] else ""
    if after["fresh_nonlinear"] is not None:
        reads = after["fresh_nonlinear"] > max(limit, after["fresh_chance"] or 0)
        lines.append(
            ("Not removed: a fresh attacker" if reads else "A fresh attacker")
            + ", trained on rows that the eraser never saw, "
            + ("still reads" if reads else "found little of")
            + f" {concept}{among}. Its linear leakage went {change('fresh_linear')}, and its "
            f"nonlinear leakage {change('fresh_nonlinear')}; guessing can reach "
            f"{percent(after['fresh_chance'])} on this many rows."
        )
        if not reads:
            lines[-1] += " It learned from half of the test rows, and more rows may find more."
        elif summary["task"] and "tcr-guard" not in summary["method"].split("+"):
            lines[-1] += " To lower this, try --method tcr-guard, which erases within task classes."
    lines.append(f"Retained: {percent(after['retained'])} of the features' variance.")
    if summary["task"]:
        lines.append(
            f"The task {summary['task']!r}: accuracy went {change('accuracy')}, and accuracy on "
            f"the worst group {change('wga')}."
        )
        lost = min((before[name] or 0) - (after[name] or 0) for name in ("accuracy", "wga"))
        if summary["given"] and not summary["settings"].get("pooled") and lost > NOTABLE_LOSS:
            lines[-1] += (
                " Removing a direction for each class can take part of the task from narrow "
                "features. To remove one for all, try --method leace-given --set pooled=true."
            )
    return [*lines, NOT_FAIRNESS]
