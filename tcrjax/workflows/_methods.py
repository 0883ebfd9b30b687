"""The erasers by their command-line names, with the settings that are tried for each."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tcrjax import erasers

from ._dataset import Dataset

Settings = dict[str, Any]
ROWS_ARGUMENTS = ("features", "concept", "task", "weights", "key", "validation")
NOT_SETTINGS = (*ROWS_ARGUMENTS, "then", "given", "score", "optimizer")


@dataclasses.dataclass(frozen=True)
class Method:
    """`grid` maps the feature width and the concepts' linear rank to settings, mildest first.

    The `fallback` settings are tried in turn only while none has met the leakage limit.
    A method with `rounds` is fitted once, and judged after each of those numbers of rounds.
    A `conditional` one leaves what the task implies of the concept, so the limit does not apply.
    """

    name: str
    fit: Callable[..., erasers.Eraser]
    grid: Callable[[int, int], Sequence[Settings]] = lambda width, rank: [{}]
    fallback: Sequence[Settings] = ()
    rounds: Sequence[int] = ()
    random: bool = True
    needs_task: bool = False
    conditional: bool = False

    def accepts(self, setting: str) -> bool:
        return (
            setting in inspect.signature(self.fit).parameters
            and setting not in NOT_SETTINGS
            and (setting != "pooled" or self.conditional)
        )

    def own_settings(self, fixed: Mapping[str, Any]) -> Settings:
        """Those of the user's settings that it has. They may be named `method.setting`."""
        own = {name.removeprefix(f"{self.name}."): fixed[name] for name in sorted(fixed, key=len)}
        return {name: value for name, value in own.items() if self.accepts(name)}

    def candidates(
        self, width: int, rank: int, fixed: Mapping[str, Any]
    ) -> tuple[list[Settings], list[Settings]]:
        """The grid and the fallback, with the user's `fixed` settings and without repeats."""
        own, grid = self.own_settings(fixed), self.grid(width, rank)
        merged = [settings | own for settings in (*grid, *self.fallback)]
        new = [(i, settings) for i, settings in enumerate(merged) if settings not in merged[:i]]
        return [s for i, s in new if i < len(grid)], [s for i, s in new if i >= len(grid)]


def _table(names: Sequence[str], *rows: Sequence[Any]) -> list[Settings]:
    return [dict(zip(names, row, strict=True)) for row in rows]


@functools.wraps(erasers.leace)
def _leace_given(*rows: Any, task: Any = None, given: Any = None, **options: Any) -> erasers.Eraser:
    return erasers.leace(*rows, given=task if given is None else given, **options)


KRAM_SETTINGS = "version", "rate_weight", "batch_size"
ERA_SETTINGS = "task_weight", "clean_task_weight", "noise", "clean_share"
METHODS = {
    method.name: method
    for method in [
        Method("leace", erasers.leace, random=False),
        Method("leace-given", _leace_given, random=False, conditional=True),
        Method("tcr-guard", erasers.tcr_guard, needs_task=True, conditional=True),
        Method("splince", erasers.splince, random=False, needs_task=True),
        Method(
            "inlp",
            erasers.inlp,
            # A strong penalty turns the probe toward the class means, which fewer rounds remove.
            lambda width, rank: [
                {"C": C, "rounds": max(min(120, (width - 1) // rank), 1)} for C in (1.0, 1e-4)
            ],
            rounds=(1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 35, 50, 70, 95),
            random=False,
        ),
        Method("rlace", erasers.rlace, lambda width, rank: [{}], fallback=[{"steps": 75_000}]),
        Method(
            "leopard",
            erasers.leopard,
            lambda width, rank: [{"rank": max((width - rank) * n // 4, 1)} for n in (4, 3)],
        ),
        Method(
            "kram",
            erasers.kram,
            lambda width, rank: _table(
                KRAM_SETTINGS, ("authors", 1.0, 200), ("published", 0.7, 256)
            ),
            fallback=_table([*KRAM_SETTINGS, "steps"], ("published", 0.3, 256, 2000)),
        ),
        Method("obliviator", erasers.obliviator, rounds=(1, 2, 4)),
        Method(
            "tcr-dis",
            erasers.tcr_dis,
            lambda width, rank: _table(
                ["learning_rate", "noise"], (1e-2, 0.28), (1e-2, 0.35), (3e-3, 0.6), (1e-2, 1.0)
            ),
            needs_task=True,
        ),
        Method(
            "tcr-era",
            erasers.tcr_era,
            # A trace of a rare concept escapes an unweighted probe, and of a balanced one does not.
            lambda width, rank: _table(
                ERA_SETTINGS, (1.0, 0.9, 0.28, 0.25), (0.85, 0.85, 0.33, 0.3), (0.3, 0.0, 0.7, 0.25)
            ),
            fallback=_table(
                ERA_SETTINGS, (0.3, 0.0, 0.7, 0.5), (0.1, 0.0, 0.7, 0.5), (0.03, 0.0, 0.5, 0.6)
            ),
            needs_task=True,
        ),
    ]
}
NETWORKS = ("tcr-dis", "tcr-era")


def parse_method(name: str, data: Dataset) -> tuple[Method, ...]:
    """The one or two methods in a name such as "tcr-dis+leace"."""
    parts = [part.strip() for part in name.lower().replace("_", "-").split("+")]
    if parts == ["tcr-dis"]:  # which alone would erase nothing
        parts.append("leace")
    if data.given is not None:
        parts = ["leace-given" if part == "leace" else part for part in parts]
    chained = len(parts) == 2 and parts[0] in NETWORKS and parts[1] not in NETWORKS
    if not set(parts) <= set(METHODS) or not (len(parts) == 1 or chained):
        finishes = ", ".join(known for known in METHODS if known not in NETWORKS)
        raise ValueError(
            f"There is no method {name!r}. Use tcr-era, one of {finishes}, or one of those after "
            "'tcr-dis+' or 'tcr-era+'."
        )
    needs_task = any(METHODS[part].needs_task for part in parts)
    if data.task is None and (needs_task or ("leace-given" in parts and data.given is None)):
        raise ValueError(f"The method {name!r} needs the task that it should keep. Add --task.")
    if "tcr-guard" in parts and data.given_name not in (None, data.task_name):
        raise ValueError("tcr-guard erases given the task. Drop --given, or use --method leace.")
    return tuple(METHODS[part] for part in parts)


def method_name(chain: Sequence[Method]) -> str:
    return "+".join(method.name for method in chain)


def check_settings(fixed: Mapping[str, Any], methods: Sequence[Method]) -> None:
    known = {
        name
        for method in methods
        for setting in filter(method.accepts, inspect.signature(method.fit).parameters)
        for name in (setting, f"{method.name}.{setting}")
    }
    if unknown := set(fixed) - known:
        usable = ", ".join(sorted(name for name in known if "." not in name)) or "none"
        raise ValueError(f"--set {min(unknown)}: no chosen method has it. They have: {usable}.")
