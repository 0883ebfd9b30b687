"""Read and edit a PyTorch model's stock forward pass, at places that are named by module path."""

import contextlib
import difflib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten

from tcrjax.models._batches import arguments

Change = Callable[[torch.Tensor], torch.Tensor]
INPUT, OUTPUT, READERS = ":input", ":output", ":readers"
PLACE = re.compile(r"(.*?)(?:(:input|:output)(?:\[(\w+)\])?)?(?::readers)?")
# For each module and side that has our hook just now, its changes in order.
HOOKED: dict[tuple[torch.nn.Module, str], list[tuple[str, Change]]] = {}


class Stop(BaseException):
    """Ends a forward pass that has given all that was wanted."""


class Place(NamedTuple):
    """A module's input or output. Without a `key`, the first that is a tensor of floats."""

    path: str
    side: str
    key: str | None

    @staticmethod
    def of(name: str) -> "Place":
        parts: Any = PLACE.fullmatch(name)
        return Place(parts[1], parts[2] or OUTPUT, parts[3])

    def __str__(self) -> str:
        if self.key is not None:
            return f"{self.path}{self.side}[{self.key}]"
        return self.path if self.path and self.side == OUTPUT else self.path + self.side


def network_of(model: Any) -> Any:
    """What takes the inputs. A sentence-transformers model adds only pooling to it."""
    return getattr(model, "transformers_model", None) or model


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile`, peft and data parallelism."""
    model = network_of(model)
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod)
    return unwrapped(model.get_base_model()) if hasattr(model, "get_base_model") else model


def modules_of(model: Any) -> dict[str, Any]:
    """By their paths in the plain model, so that a wrapper changes no site's name."""
    inner = unwrapped(model).named_modules()
    return {path.replace("._orig_mod", ""): own for path, own in inner} | {"": network_of(model)}


def module_lookup(model: Any) -> Callable[[str], Any]:
    """Looks up the module of a place."""
    modules = dict(model.named_modules()) | modules_of(model)

    def find(place: str) -> Any:
        if (path := Place.of(place).path) not in modules:
            close = difflib.get_close_matches(path, modules, 3, 0.3)
            raise ValueError(
                f"The model has no module {path!r}. Name one of `model.named_modules()`"
                + (f", such as {', '.join(map(repr, close))}." if close else ".")
            )
        return modules[path]

    return find


def float_tensors(value: Any) -> dict[str | None, torch.Tensor]:
    """Those of a module's arguments or outputs, by position or name. The first has `None` too."""
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
    named = value if isinstance(value, Mapping) else {0: value}
    found: dict[str | None, torch.Tensor] = {
        str(key): own
        for key, own in named.items()
        if isinstance(own, torch.Tensor) and own.is_floating_point()
    }
    return {None: next(iter(found.values()))} | found if found else {}


def replaced(value: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    """Wherever it stands, since attention may get one tensor as its query, key and value."""
    if isinstance(value, tuple | list):
        items = [new if own is old else own for own in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        for key in [key for key, own in value.items() if own is old]:
            value[key] = new  # in place, to keep a `ModelOutput`
    return new if value is old else value


def hook(module: torch.nn.Module, side: str, change: Callable[[Any], Any], first: bool) -> Any:
    """Pass a module's output, or a dictionary of all its arguments, through `change`."""

    def before(_: Any, args: Any, kwargs: Any) -> Any:
        given = change(dict(enumerate(args)) | kwargs)
        return tuple(given.pop(index) for index in range(len(args))), given

    if side == INPUT:
        return module.register_forward_pre_hook(before, with_kwargs=True, prepend=first)
    return module.register_forward_hook(lambda _, __, output: change(output), prepend=first)


@contextlib.contextmanager
def _changes_at(module: torch.nn.Module, side: str) -> Iterator[None]:
    changes = HOOKED[module, side] = []

    def apply(value: Any) -> Any:
        for place, change in changes:
            if (old := float_tensors(value).get(Place.of(place).key)) is None:
                raise ValueError(f"The site {place!r} holds no tensor of floats. Name another.")
            value = replaced(value, old, change(old))
        return value

    try:
        # First, so that hooks which were there before, as for `output_hidden_states`, see the edit.
        with hook(module, side, apply, first=True):
            yield
    finally:
        del HOOKED[module, side]


@contextlib.contextmanager
def hooked(model: torch.nn.Module, changes: Sequence[tuple[str, Change]]) -> Iterator[None]:
    """Changes at one place run in the order in which they were hooked."""
    find = module_lookup(model)
    with contextlib.ExitStack() as stack:
        # Compiled code and fused attention both run without calling their modules' hooks.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        fused = torch.backends.mha
        stack.callback(fused.set_fastpath_enabled, fused.get_fastpath_enabled())
        fused.set_fastpath_enabled(False)
        for place, change in changes:
            if (key := (find(place), Place.of(place).side)) not in HOOKED:
                stack.enter_context(_changes_at(*key))
            HOOKED[key].append((place, change))
            stack.callback(HOOKED[key].remove, (place, change))
        yield


def places(site: str, readers: Sequence[str]) -> list[str]:
    """Where a site is hooked."""
    return [reader + INPUT for reader in readers] if site.endswith(READERS) else [site]


def editor(site: str, eraser: Any) -> Change:
    """An eraser that follows its input's device, and computes in float32 or wider."""
    module, (width,) = eraser.to_torch(), eraser.widths

    def edit(values: torch.Tensor) -> torch.Tensor:
        _require_width(site, values, width)
        with torch.autocast(values.device.type, enabled=False):
            return module.to(values.device)(values).to(values.dtype)

    return edit


def adder(site: str, vector: Any) -> Change:
    """Adds a vector, which follows its input's device and float type."""
    vector = torch.as_tensor(vector, dtype=torch.float32)

    def add(values: torch.Tensor) -> torch.Tensor:
        _require_width(site, values, len(vector))
        return (values + vector.to(values.device)).to(values.dtype)

    return add


def _require_width(site: str, values: torch.Tensor, width: int) -> None:
    if values.shape[-1] != width:
        raise ValueError(
            f"The site {site!r} has width {values.shape[-1]}, but was fitted on {width}. Use the "
            "model that the edit was fitted on."
        )


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients, and afterwards each module's mode as it was."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def moved(tree: Any, device: Any) -> Any:
    """A copy, which the model may overwrite."""
    leaves, structure = tree_flatten(tree)
    copies = [own.detach().to(device, copy=True) if torch.is_tensor(own) else own for own in leaves]
    leaves.clear()  # a cycle holds this list, and would hold a batch's stream until it is collected
    return structure.unflatten(copies)


def parameters_of(model: Any) -> Mapping[str, Any]:
    """Those of its `forward`."""
    return inspect.signature(unwrapped(model).forward).parameters


def on_device(model: Any, inputs: Any) -> Any:
    return moved(inputs, next(model.parameters()).device)


def call(model: torch.nn.Module, inputs: Any) -> Any:
    """The model's output, or `None` if a hook ends the pass."""
    args, kwargs = arguments(inputs)
    if "use_cache" in parameters_of(model):
        kwargs.setdefault("use_cache", False)
    with contextlib.suppress(Stop):
        return network_of(model)(*args, **kwargs)


def run(model: torch.nn.Module, inputs: Any) -> Any:
    """`call`, on a copy of the inputs on the model's device."""
    return call(model, on_device(model, inputs))


def read(model: torch.nn.Module, inputs: Any, where: Sequence[str]) -> dict[str, torch.Tensor]:
    """The values at some places, from a pass that ends at the last."""
    found: dict[str, torch.Tensor] = {}
    wanted = dict.fromkeys(where)

    def keep(place: str) -> Change:
        def change(values: torch.Tensor) -> torch.Tensor:
            found[place] = moved(values, "cpu")
            if len(found) == len(wanted):
                raise Stop
            return values

        return change

    with hooked(model, [(place, keep(place)) for place in wanted]):
        run(model, inputs)
    if missed := [place for place in wanted if place not in found]:
        raise ValueError(f"The site {missed[0]!r} does not run on every batch. Name another.")
    return found
