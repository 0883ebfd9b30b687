"""A MkDocs hook that fills in the public signatures and docstrings, and the erasers' catalogue."""

import inspect
from collections.abc import Iterator
from typing import Any

import tcrjax as tcr


def public() -> dict[str, dict[str, Any]]:
    """Each public module's names and values."""
    top = {name: getattr(tcr, name) for name in tcr.__all__}
    modules = {"tcr": {name: value for name, value in top.items() if callable(value)}}
    for module in (tcr.erasers, tcr.evaluation, tcr.audit, tcr.transfer, tcr.topology, tcr.data):
        modules[module.__name__] = {name: getattr(module, name) for name in module.__all__}
    for module in (tcr.models, tcr.distill):
        modules[module.__name__] = {name: getattr(module, name) for name in module.__all__}
    for module in (tcr.transfer.nnx, tcr.transfer.linen):
        modules[module.__name__] = {"Penalty": module.Penalty, "TransferLoss": module.TransferLoss}
    return modules | {"tcrjax.sklearn": {"ConceptEraser": tcr.sklearn.ConceptEraser}}


def entry(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, property):
        yield f"```text\n{name}\n\n{inspect.getdoc(value)}\n```"
        return
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    yield f"```python\n{name}{' '.join(str(bare).split())}\n```"
    yield f"```text\n{inspect.getdoc(value)}\n```"
    for member in vars(value) if inspect.isclass(value) else ():
        own = getattr(value, member, None)
        documented = (inspect.isroutine(own) or isinstance(own, property)) and own.__doc__
        if documented and not member.startswith(("_", "set_")):
            yield from entry(f"{name}.{member}", own)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "api.md":
        header, *rows = tcr.erasers.catalogue_table()
        lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        return markdown.replace("<!-- catalogue -->", "\n".join(lines))
    parts = [markdown]
    for module, values in public().items():
        parts.append(f"## {module.replace('tcrjax', 'tcr')}")
        for name, value in values.items():
            parts += [f"### {name}", *entry(name, value)] if callable(value) else []
    return "\n\n".join(parts)
