"""Say in plain words what an audit found."""

from typing import Any

from ._verdict import caveats, summary_headlines


def audit_headlines(summary: dict[str, Any]) -> list[str]:
    if summary["scorecard"]:
        return summary_headlines(summary, summary["eraser"])
    why = "The eraser saw every row of this file. Next: audit it on rows that it never saw."
    return [f"{name}: NOT MEASURABLE. {why}" for name in summary["concepts"]]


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


def coordinates_verdict(result: dict[str, Any], eraser: str) -> str:
    if result["equivariant"]:
        return (
            f"Independent of coordinates: {eraser} made the same edit however the features were "
            "remixed, so it is equivariant."
        )
    size = "" if result["discrepancy"] is None else f" by up to {result['discrepancy']:.0%}"
    control = "Rotations left it alone" if result["control_passes"] else "Even rotations changed it"
    return (
        f"Depends on coordinates: remixing the features, which loses nothing, changed the edit of "
        f"{eraser}{size}, so it is not equivariant. {control}. What it removes is partly a fact "
        "about how the features are written down."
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
