"""Say in plain words what an erasure did and did not do, and what an audit or a sweep found."""

from typing import Any

import numpy as np

from tcrjax.audit import AXES, coordinates_verdict
from tcrjax.wording import remarks

NOT_FAIRNESS = (
    "Erasure alone does not make a model fair. It hides one labelled concept from some probes; "
    "proxies for it, biased labels and the way decisions are used are all still there. Check the "
    "model that you train on these features, group by group."
)


def erasure_verdict(summary: dict[str, Any]) -> list[str]:
    """The headlines of `erase`, and then what else its reader must know."""
    lines = list(summary["headlines"])
    if summary["feasible"] is False and not summary["auto"]:
        lines.append(
            f"No setting brought linear leakage under {summary['leakage_limit']:.0%} on both train "
            "and validation rows, so the least leaky was kept."
        )
    return lines + caveats(summary)


def caveats(summary: dict[str, Any]) -> list[str]:
    within = summary["within"]
    implied = f"What {within!r} itself implies of a concept is not counted as leakage, and stays."
    columns = remarks(summary["scorecard"]) if summary["scorecard"] else []
    return columns + [implied] * bool(within) + [NOT_FAIRNESS]


def audit_verdict(summary: dict[str, Any]) -> list[str]:
    concept = " and ".join(repr(name) for name in summary["concepts"])
    lines = [_linear(summary["attack"], concept), *summary["headlines"]]
    if summary["equivariance"]:
        lines.append(coordinates_verdict(summary["equivariance"], summary["eraser"]))
    return [*lines, _directions(summary), *caveats(summary)]


def _linear(attack: dict[str, Any], concept: str) -> str:
    measured = (
        f"a new linear probe scores {attack['auroc']:.2f} on {concept}, against "
        f"{attack['intact_auroc']:.2f} without the eraser (AUROC: 0.5 is guessing, 1 is perfect)."
    )
    if attack["shared_rows"] or attack["shared_sources"]:
        measured += " Treat this with care, since the rows are not all fresh: see the warnings."
    if attack["intact_interval"][0] <= 0.5:
        return f"Little to erase: {measured} Even the unedited score may be chance."
    if attack["envelope"] is None:
        return f"Not judged: {measured} That means little until the eraser's rows are known."
    usual = "{low:.2f} to {high:.2f}".format(**attack["envelope"])
    if attack["verdict"] == "above":
        return (
            f"Still there: {measured} Having few rows to fit on would explain only {usual}, so the "
            "eraser misses part of the concept, or these rows differ from those that fitted it."
        )
    return (
        f"Erased as far as the rows allow, for a linear probe: {measured} A correct linear eraser "
        f"fitted on as many rows leaves {usual}, so this is no evidence that it missed a direction."
    ) + (
        " What is left can still be used; more rows would lower it." * (attack["interval"][0] > 0.5)
    )


def _directions(summary: dict[str, Any]) -> str:
    count, rank = summary["count"], summary["dimensions"]["cross_covariance_rank"]

    def steps(row: dict[str, Any]) -> str:
        return f"{row['count']}{' or more' * row['censored']}"

    rows = sorted(count["across_metrics"].values(), key=lambda row: (row["count"], row["censored"]))
    others = (
        f"from {steps(rows[0])} to {steps(rows[-1])}" if count["depends_on_metric"] else "the same"
    )
    found = f"at least {rank} linear direction{'s' * (rank > 1)}" if rank else "no linear direction"
    return (
        f"The rows show {found} of the concept. Repeated erasure with the {count['procedure']!r} "
        f"procedure counts {steps(count)}, and other ways of measuring distance give {others}. "
        "Such a count describes a procedure; do not report it as the concept's dimension."
    )


def sweep_verdict(summary: dict[str, Any]) -> list[str]:
    counts, censored = np.array(summary["counts"]), np.array(summary["censored"])
    means, noun = counts.mean(axis=1), AXES[summary["maps"]].lower()
    changed = int((counts != counts[:1]).any(axis=0).sum())
    if len(counts) == 1:
        lines = [f"The mean count is {means[0]:.2f}. Give several --shears to see if it changes."]
    elif censored.all():
        lines = ["No run stopped by itself, so nothing can be compared. Try --set max_steps=100."]
    elif changed:
        low, high = (summary["shears"][index] for index in (means.argmin(), means.argmax()))
        lines = [
            f"The count depends on the coordinates: it changed with the {noun} for {changed} of "
            f"{summary['seeds']} seeds, and its mean runs from {means.min():.2f} at {low:g} to "
            f"{means.max():.2f} at {high:g}. These maps lose no information, so the count "
            "describes the procedure and is not a dimension of the concept."
        ]
    else:
        lines = [
            f"No {noun} changed the count for any seed; its mean is {means[0]:.2f}. It still "
            "depends on the procedure, and is not a dimension of the concept."
        ]
    if (counts == 0).any():
        lines.append(
            f"In {(counts == 0).sum()} runs even the first probe failed. The concept may be weak, "
            "or the probe unsuited to these features: try --procedure covariance."
        )
    if censored.any():
        lines.append(
            f"{censored.sum()} of {censored.size} runs reached the limit of {counts.max()} steps, "
            "so their counts are lower bounds."
        )
    if summary["departures"]:
        lines.append(f"Why this count can change: {'; '.join(summary['departures'])}.")
    return lines
