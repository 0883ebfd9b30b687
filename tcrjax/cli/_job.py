"""What every command does around its workflow: shared flags, progress, and printing the result."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _options as option
from ._printing import print_lines, progress_bar

Summary = dict[str, Any]


class Rows(NamedTuple):
    """A file and its columns, and the options of a job on them."""

    table: Any
    columns: Any
    options: Any

    def load(self) -> Any:
        from tcrjax import workflows

        return workflows.load_dataset(self.table, self.columns, self.options.seed)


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
    copies: option.Copies = True,
    limit: option.Limit = 0.1,
    seed: option.Seed = 0,
    **own: Any,
) -> Rows:
    from tcrjax import data, workflows

    names = concept, features, task, split, source, intersect, given
    options = workflows.Options(
        seed, limit, own.get("pca"), option.parse_settings(own.get("settings"))
    )
    skip = missing == "skip"
    columns = workflows.Columns(*names, skip, drop or (), copies)
    return Rows(data.read_table(file, labels, on, skip), columns, options)


def job(
    show: Callable[[Summary], None],
    writes: str = "",
    failure: Callable[[Summary], str | None] = lambda summary: None,
) -> Callable[[Callable[..., Summary]], Callable[..., None]]:
    """Make a command of a function that returns its summary, which is shown or printed as JSON.

    The function is passed `progress`. If it takes `rows`, the command has the flags of `_read`.
    Its `--out` is locked while it runs. `writes` are the files in that folder, and `failure` may
    turn a summary into an error.
    """

    def decorate(run: Callable[..., Summary]) -> Callable[..., None]:
        own = inspect.signature(run).parameters
        shared = list(inspect.signature(_read).parameters.values())[:-1] if "rows" in own else []

        @functools.wraps(run)
        def command(**flags: Any) -> None:
            as_json, out = flags.pop("json"), flags.get("out")
            with progress_bar() as progress, contextlib.ExitStack() as held:
                from tcrjax import workflows

                if out:
                    held.enter_context(workflows.claim(out, run.__name__, bool(writes)))
                flags |= {"progress": progress} | ({"rows": _read(**flags)} if shared else {})
                summary = run(**{name: flags[name] for name in own})
            if as_json:
                print(json.dumps(summary, indent=2, allow_nan=False))
            else:
                show(summary)
                print_lines([f"Wrote {writes} and report.html in {out}"] if writes and out else [])
            if message := failure(summary):
                raise ValueError(message)

        keyword = inspect.Parameter.KEYWORD_ONLY
        flags = [
            *shared[:3],
            *(p for n, p in own.items() if n not in ("rows", "progress")),
            *shared[3:],
        ]
        flags.append(inspect.Parameter("json", keyword, default=False, annotation=option.Json))
        command.__signature__ = inspect.Signature([one.replace(kind=keyword) for one in flags])  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in flags}
        return command

    return decorate
