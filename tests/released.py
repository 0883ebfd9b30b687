"""The public interface. At a release: `python -m tests.released > tests/data/FILE.json`."""

import dataclasses
import inspect
import json

import typer.main

import tcrjax as tcr
from tcrjax.cli import app

MODULES = "", "erasers", "evaluation", "audit", "transfer", "topology", "data", "sklearn"


def arguments(value):
    """Each parameter's name, whether it may come by position, and its default if that is plain."""

    def default(own):
        plain = own.default is None or isinstance(own.default, bool | int | float | str | tuple)
        return "required" if own.default is own.empty else repr(own.default) if plain else "given"

    parameters = inspect.signature(value).parameters.values()
    return [
        f"{'*' * (own.kind == own.KEYWORD_ONLY)}{own.name}={default(own)}" for own in parameters
    ]


def members(value):
    fields = (
        [own.name for own in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    )
    own = [name for base in value.__mro__ if "tcrjax" in base.__module__ for name in vars(base)]
    return sorted({name for name in (*fields, *own) if not name.startswith("_")})


def public():
    for prefix in MODULES:
        module = getattr(tcr, prefix) if prefix else tcr
        yield from (
            (f"{prefix}.{name}".lstrip("."), getattr(module, name)) for name in module.__all__
        )
    for flavour in ("nnx", "linen"):
        yield f"transfer.{flavour}.TransferLoss", getattr(tcr.transfer, flavour).TransferLoss


def commands():
    return {
        name: [f"{flag}={own.default}" for own in command.params for flag in own.opts]
        for name, command in typer.main.get_command(app).commands.items()
    }


def interface():
    values = {name: value for name, value in public() if callable(value)}
    return {
        "arguments": {name: arguments(value) for name, value in values.items()},
        "members": {
            name: members(value) for name, value in values.items() if inspect.isclass(value)
        },
        "commands": commands(),
    }


if __name__ == "__main__":
    parts = [
        f' "{part}": {{\n'
        + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in own.items())
        + "\n }"
        for part, own in interface().items()
    ]
    print("{\n" + ",\n".join(parts) + "\n}")
