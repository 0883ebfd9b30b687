"""What each eraser declares of itself. Everything that offers a choice of erasers reads this."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tcrjax.frames import takes_frames
from tcrjax.wording import AUTO_ADVICE

F = TypeVar("F", bound=Callable[..., Any])
Options = dict[str, Any]

AUTO, ALIGN = "auto", "align"  # the methods that `fit` takes as whole jobs
ROWS_ARGUMENTS = "features", "concept", "task", "weights", "key", "validation"
NOT_OPTIONS = *ROWS_ARGUMENTS, "then", "given", "units", "first", "secret", "score", "optimizer"


@dataclasses.dataclass(frozen=True)
class Method:
    """One entry of `CATALOGUE`.

    Attributes:
        name: for `tcr.fit` and `--method`.
        fit: a function with the erasers' shared signature.
        guarantee: what holds on the fitting rows, in a sentence or two.
        linear: whether the fitted eraser has a `matrix`.
        needs_task, needs_key, needs_classes: what it cannot be fitted without.
        needs_label: whether the fitted eraser takes each row's concept when it is applied.
        conditional: whether it leaves what a task implies of the concept.
        precedes: whether it is a network that another eraser may follow, as `then`.
        traceable: whether it can be fitted under `jit` and `vmap`.
        streams: whether it needs only moments, and so is fitted on all rows of a large file.
        stronger: how to make it leak less to nonlinear attackers, if it fights those.
        grid: from the width and the concepts' linear rank, the options to try, mildest first.
        fallback: options that are tried in turn only while none has met the leakage limit.
        rounds: the numbers of rounds at which one fit is judged, by `first_rounds`.
        probed: whether `history` holds the scores of probes, and not a training loss.
        recorded: the options that a fit's `settings` stand for under other names.
        compared: its place among the methods that `compare` runs by default.

    >>> tcr.erasers.CATALOGUE["tcr-guard"].conditional
    True
    """

    name: str
    fit: Callable[..., Any]
    guarantee: str = "Nothing."
    linear: bool = False
    needs_task: bool = False
    needs_key: bool = False
    needs_classes: bool = False
    needs_label: bool = False
    conditional: bool = False
    precedes: bool = False
    traceable: bool = True
    stronger: str | None = None
    grid: Callable[[int, int], Sequence[Options]] = lambda width, rank: [{}]
    fallback: Sequence[Options] = ()
    rounds: Sequence[int] = ()
    probed: bool = False
    recorded: Callable[[Options], Options] = lambda settings: {}
    compared: int | None = None
    streams: bool = False

    @property
    def defaults(self) -> Options:
        return {name: own.default for name, own in inspect.signature(self.fit).parameters.items()}

    def accepts(self, option: str) -> bool:
        known = option in self.defaults and option not in NOT_OPTIONS
        return known and (option != "pooled" or self.conditional)

    def own_options(self, fixed: Mapping[str, Any]) -> Options:
        """Those of the user's options that it has. They may be named `method.option`."""
        own = {name.removeprefix(f"{self.name}."): fixed[name] for name in sorted(fixed, key=len)}
        return {name: value for name, value in own.items() if self.accepts(name)}

    def candidates(
        self, width: int, rank: int, fixed: Mapping[str, Any]
    ) -> tuple[list[Options], list[Options]]:
        """The grid and the fallback, with the user's `fixed` options and without repeats."""
        own, grid = self.own_options(fixed), self.grid(width, rank)
        merged = [options | own for options in (*grid, *self.fallback)]
        new = [(i, options) for i, options in enumerate(merged) if options not in merged[:i]]
        return [s for i, s in new if i < len(grid)], [s for i, s in new if i >= len(grid)]


CATALOGUE: dict[str, Method] = {}


def catalogued(name: str, **declared: Any) -> Callable[[F], F]:
    """Enter an eraser's function in `CATALOGUE`, with the fields of `Method`.

    >>> idle = tcr.erasers.catalogued("idle", linear=True)(lambda features, concept, **_: None)
    >>> tcr.erasers.CATALOGUE.pop("idle").linear
    True
    """

    def enter(fit: F) -> F:
        fit = takes_frames(fit)
        CATALOGUE[name] = Method(name, fit, **declared)
        return fit

    return enter


def table(names: Sequence[str], *rows: Sequence[Any]) -> list[Options]:
    return [dict(zip(names, row, strict=True)) for row in rows]


class Plan(tuple[Method, ...]):
    """One method, or a network and the method that follows it."""

    @property
    def name(self) -> str:
        return "+".join(method.name for method in self)

    @property
    def conditional(self) -> bool:
        return self[-1].conditional

    def function(self, options: Mapping[str, Any]) -> Callable[..., Any]:
        """The whole as one eraser's function, with the library's defaults for what is not set."""
        first, *rest = (functools.partial(part.fit, **part.own_options(options)) for part in self)
        return (
            functools.partial(first, then=rest[0] if rest else None) if self[0].precedes else first
        )


def plan_of(name: str, has_given: bool = False) -> Plan:
    """The methods in a name such as "tcr-dis+leace", in conditional form if a label is given."""
    parts = [part.strip() for part in str(name).lower().replace("_", "-").split("+")]
    if AUTO in parts:
        raise ValueError(
            "auto chooses among erasers by their scorecards, so it stands alone, in `tcrjax erase` "
            "or `tcr.fit`. Use the eraser that it gives there, or name one method here."
        )
    if len(parts) == 1 and parts[0] in CATALOGUE:
        then = CATALOGUE[parts[0]].defaults.get("then")
        parts += [own.name for own in CATALOGUE.values() if own.fit is then]
    if has_given:
        parts = [f"{part}-given" if f"{part}-given" in CATALOGUE else part for part in parts]
    networks = [own.name for own in CATALOGUE.values() if own.precedes]
    chained = len(parts) == 2 and parts[0] in networks and parts[1] not in networks
    if not set(parts) <= set(CATALOGUE) or not (len(parts) == 1 or chained):
        raise ValueError(
            f"There is no method {name!r}. Use one of {', '.join(sorted([AUTO, *CATALOGUE]))}, "
            f"or another after {' or '.join(repr(f'{own}+') for own in networks)}."
        )
    return Plan(CATALOGUE[part] for part in parts)


def check_options(fixed: Mapping[str, Any], methods: Sequence[Method]) -> None:
    for name in sorted(fixed):
        if not any(method.own_options({name: None}) for method in methods):
            usable = {own for method in methods for own in filter(method.accepts, method.defaults)}
            raise ValueError(
                f"The option {name!r}: no chosen method has it. They have: "
                f"{', '.join(sorted(usable)) or 'none'}. `tcrjax methods` lists others."
            )


def next_method(name: str, has_task: bool, has_classes: bool) -> str:
    """What to try if a nonlinear attacker still reads the output of this method, or of any."""
    if name == AUTO:
        return "label more train rows, or allow more leakage"
    last = CATALOGUE.get(name.split("+")[-1])
    own = last and last.stronger and (last.conditional or not (has_task and has_classes))
    return f"{last.stronger}, or {AUTO_ADVICE}" if last and own else AUTO_ADVICE


def catalogue_table() -> list[list[str]]:
    """A header, and a row for each method."""

    def cells(own: Method) -> list[str]:
        needs = {"task": own.needs_task, "key": own.needs_key, "classes": own.needs_classes}
        needs["labels to apply"] = own.needs_label
        kind = "linear" if own.linear else "nonlinear"
        if own.conditional:
            kind += ", conditional"
        return [own.name, kind, ", ".join(filter(needs.get, needs)) or "–", own.guarantee]

    rows = [cells(CATALOGUE[name]) for name in sorted(CATALOGUE)]
    return [["Method", "Map", "Needs", "On the fitting rows, it guarantees"], *rows]
