"""The one rule by which every job chooses among candidates that held-out rows have measured."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tcrjax.core import plain
from tcrjax.erasers import Eraser, Options
from tcrjax.evaluation import best_within


class Candidate(NamedTuple):
    """An eraser, and how a job's criterion sees it.

    Attributes:
        method, settings: its name and options, as the result will give them.
        shortfall: how far it is from the job's constraint, such as a budget. 0 or less meets it.
        merit: what the job wants most of. Tuples are compared from their first entry.
        figures: what else is reported of it.
    """

    eraser: Eraser
    method: str
    settings: Options
    shortfall: float
    merit: float | tuple[float, ...]
    figures: dict[str, Any]


class Choice(NamedTuple):
    """An eraser, and for `Erasure` how it was arrived at."""

    eraser: Eraser
    method: str
    settings: Options
    candidates: tuple[dict[str, Any], ...]
    feasible: bool | None
    notes: tuple[str, ...] = ()


def choose(candidates: Sequence[Candidate], tolerance: float = 0.0) -> Choice:
    """The `best_within` the constraint, with a record of all."""
    shortfalls, merits = zip(*((own.shortfall, own.merit) for own in candidates), strict=True)
    best, feasible = best_within(shortfalls, merits, tolerance)
    described = tuple(
        plain({"method": own.method, "settings": own.settings, "chosen": i == best} | own.figures)
        for i, own in enumerate(candidates)
    )
    return Choice(*candidates[best][:3], described, feasible)
