"""The one rule by which every job chooses among candidates that held-out rows have measured."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcrjax.core import plain
from tcrjax.erasers import Eraser, Options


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
    """The candidate of most merit among those that meet the constraint. Ties go to the first.

    If none meets it, those within `tolerance` of the least shortfall compete instead.
    """
    shortfalls = np.nan_to_num([own.shortfall for own in candidates], nan=np.inf, posinf=np.inf)
    feasible = bool(shortfalls.min() <= 0)
    bar = 0 if feasible else shortfalls.min() + tolerance
    best = max(np.flatnonzero(shortfalls <= bar), key=lambda index: candidates[index].merit)
    described = tuple(
        plain({"method": own.method, "settings": own.settings, "chosen": i == best} | own.figures)
        for i, own in enumerate(candidates)
    )
    return Choice(*candidates[best][:3], described, feasible)
