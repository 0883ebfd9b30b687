"""What every command does around its workflow: shared flags, progress, and printing the result."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import typer

import tcrjax

from . import _options as option
from ._interrupt import RESUMING
from ._printing import print_headlines, print_lines, progress_bar

Summary = dict[str, Any]
NAMES_OR_PATHS = "model", "split"
JUDGING_FLAGS = "task", "split", "intersect", "copies", "pairs", "limit"


class Inputs(NamedTuple):
    """A file and its columns, and the options of a job on them."""

    table: Any
    columns: Any
    options: Any

    def load(self, streams: bool = False) -> Any:
        from tcrjax import workflows

        return workflows.load_dataset(self.table, self.columns, self.options.seed, None, streams)


def _read(
    file: option.File,
    concept: option.Concept,
    task: option.Task = None,
    split: option.Split = None,
    given: option.Given = None,
    features: option.Features = "features",
    drop: option.Drop = None,
    labels: option.Labels = None,
    on: option.On = None,
    missing: option.Missing = option.Gaps.error,
    source: option.Source = None,
    intersect: option.Intersect = False,
    copies: option.Copies = None,
    pairs: option.Pairs = None,
    limit: option.Limit = 0.1,
    seed: option.Seed = 0,
    **own: Any,
) -> Inputs:
    from tcrjax import data, workflows

    skip = missing == "skip"
    table = None
    if file is not None:  # `sweep` can do without
        table = data.read_table(file, labels or (), on, skip)
        table, split = workflows.with_split(table, split, skip)
    names = concept, features, task, split, source, intersect, given
    columns = workflows.Columns(*names, skip, drop or (), copies, pairs)
    settings = option.parse_settings(own.get("settings"))
    return Inputs(table, columns, workflows.Options(seed, limit, own.get("pca"), settings))


def job(
    show: Callable[[Summary], None],
    failure: Callable[[Summary], str | None] = lambda summary: None,
    missed: Callable[[Summary], bool] = lambda summary: False,
    read: Callable[..., Any] = _read,
    without: Collection[str] = (),
) -> Callable[[Callable[..., Summary]], Callable[..., None]]:
    """Make a command of a function that returns its summary, which is shown or printed as JSON.

    The function is passed `progress`. If it takes `inputs`, `read` makes them, and the command
    also has the flags of `read`, but for those that it declares itself or does `without`. Its
    `--out` is claimed while it runs. `failure` may turn a summary into an error. If the summary
    `missed`, the work was done and the answer is no: the exit status is 1.
    """

    def decorate(run: Callable[..., Summary]) -> Callable[..., None]:
        own, name = inspect.signature(run).parameters, run.__name__
        offered = inspect.signature(read).parameters if "inputs" in own else {}
        shared = [one for flag, one in offered.items() if flag not in (*own, *without, "own")]

        @functools.wraps(run)
        def command(**flags: Any) -> None:
            as_json, overwrite, out = flags.pop("json"), flags.pop("overwrite"), flags["out"]
            with progress_bar() as progress, contextlib.ExitStack() as held:
                from tcrjax import workflows

                if out:
                    asked = _paths(flags), overwrite, _work(name, flags)
                    held.enter_context(workflows.claim(out, name, *asked))
                flags |= {"progress": progress} | ({"inputs": read(**flags)} if shared else {})
                summary = run(**{flag: flags[flag] for flag in own})
            if as_json:
                print(json.dumps(summary, indent=2, allow_nan=False))
            else:
                show(summary)
                listing = out and show is not print_headlines
                if listing and (paths := workflows.outputs(out, name)) != [out]:
                    *first, last = (path.name for path in paths if path.exists())
                    print_lines([f"Wrote {', '.join(first)} and {last} in {out}"])
            if message := failure(summary):
                raise ValueError(message)
            if missed(summary):
                raise typer.Exit(1)

        keyword = inspect.Parameter.KEYWORD_ONLY
        flags = [
            *shared[:3],
            *(p for n, p in own.items() if n not in ("inputs", "progress")),
            *shared[3:],
            inspect.Parameter("overwrite", keyword, default=False, annotation=option.Overwrite),
            inspect.Parameter("json", keyword, default=False, annotation=option.Json),
        ]
        flags.sort(key=lambda one: one.default is not one.empty)  # the required ones come first
        command.__signature__ = inspect.Signature([one.replace(kind=keyword) for one in flags])  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in flags}
        return command

    return decorate


def _paths(flags: dict[str, Any]) -> list[Path]:
    """Every path that a command was given to read."""
    found = [Path(flags[name]) for name in NAMES_OR_PATHS if flags.get(name)]
    for value in (value for name, value in flags.items() if name != "out"):
        values = value if isinstance(value, list | tuple) else [value]
        found += [own for own in values if isinstance(own, Path)]
    return found


def _work(command: str, flags: dict[str, Any]) -> Any:
    """What a command that may be run again in its folder was asked for, and else `None`."""
    from tcrjax import workflows

    if command == "demo":
        return workflows.Work(command)
    if command not in RESUMING:
        return None
    methods = option.comma_list(flags.get("methods")) or ["usual"]
    runs = [f"{method} {seed}" for method in methods for seed in range(flags["seeds"])]
    fixed = {k: v for k, v in flags.items() if k not in ("methods", "seeds", "chunk", "out")}
    fixed["version"] = tcrjax.__version__
    # A file counts by its contents, which `claim` reads, and not by its path.
    return workflows.Work(json.dumps(fixed, sort_keys=True, default=lambda path: "file"), runs)
