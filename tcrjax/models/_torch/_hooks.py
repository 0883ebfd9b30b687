"""Read and edit a PyTorch model's stock forward pass, at sites that are named by module path."""

import contextlib
import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tcrjax.core import warn
from tcrjax.models._batches import arguments

Change = Callable[[torch.Tensor], torch.Tensor]
INPUT, READERS = ":input", ":readers"
HOOKED: list[torch.nn.Module] = []  # the models that have our hooks just now


class Stop(BaseException):
    """Ends a forward pass that has given all that was wanted."""


def module_at(model: torch.nn.Module, site: str) -> torch.nn.Module:
    path = site.removesuffix(INPUT).removesuffix(READERS)
    modules = dict(model.named_modules())
    if path not in modules:
        close = difflib.get_close_matches(path, modules, 3, 0.3)
        raise ValueError(
            f"The model has no module {path!r}. Name one of `model.named_modules()`"
            + (f", such as {', '.join(map(repr, close))}." if close else ".")
        )
    return modules[path]


def hook(model: torch.nn.Module, site: str, change: Change) -> Any:
    """Pass a module's output, or with ":input" its input, through `change`."""

    def changed(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return change(value)
        if type(value) in (tuple, list) and value:
            return type(value)([changed(value[0]), *value[1:]])
        if isinstance(value, dict) and value:
            first = next(iter(value))
            value[first] = changed(value[first])  # in place, to keep a `ModelOutput`
            return value
        raise ValueError(f"The site {site!r} holds no tensor of floats. Name another module.")

    def before(_: Any, args: Any, kwargs: Any) -> Any:
        return (changed(args), kwargs) if args else (args, changed(kwargs))

    module = module_at(model, site)
    if site.endswith(INPUT):
        return module.register_forward_pre_hook(before, with_kwargs=True)
    # First, so that hooks which were there before, as for `output_hidden_states`, see the edit.
    return module.register_forward_hook(lambda _, __, output: changed(output), prepend=True)


@contextlib.contextmanager
def hooked(model: torch.nn.Module, changes: Sequence[tuple[str, Change]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for site, change in changes:
            stack.enter_context(hook(model, site, change))
        HOOKED.append(model)
        stack.callback(HOOKED.remove, model)
        yield


def places(site: str, readers: Sequence[str]) -> list[str]:
    """Where a site is hooked."""
    return [reader + INPUT for reader in readers] if site.endswith(READERS) else [site]


def editor(site: str, eraser: Any) -> Change:
    """An eraser that follows its input's device, and computes in float32 or wider."""
    module, (width,) = eraser.to_torch(), eraser.widths

    def edit(values: torch.Tensor) -> torch.Tensor:
        if values.shape[-1] != width:
            raise ValueError(
                f"The site {site!r} has width {values.shape[-1]}, but was fitted on {width}. Use "
                "the model that the scrubber was fitted on."
            )
        with torch.autocast(values.device.type, enabled=False):
            return module.to(values.device)(values)

    return edit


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
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), tree)


def forward(model: torch.nn.Module, inputs: Any) -> Any:
    """The model's output, or `None` if a hook ends the pass."""
    args, kwargs = arguments(moved(inputs, next(model.parameters()).device))
    takes, mask = inspect.signature(model.forward).parameters, kwargs.get("attention_mask")
    if "use_cache" in takes:
        kwargs.setdefault("use_cache", False)
    relative = getattr(getattr(model, "config", None), "rope_parameters", None)
    counts_padding = "position_ids" in takes and "position_ids" not in kwargs and not relative
    if counts_padding and mask is not None and mask.ndim == 2 and not mask[:, 0].all():
        warn(
            "A batch is padded on the left, which may shift this model's positions and so change "
            "every figure. Pad on the right, or add `position_ids` to the inputs."
        )
    with contextlib.suppress(Stop):
        return model(*args, **kwargs)


def read(model: torch.nn.Module, inputs: Any, where: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """The values at some sites, each hooked at `where[site]`, from a pass that ends at the last."""
    found: dict[str, torch.Tensor] = {}

    def keep(site: str) -> Change:
        def change(values: torch.Tensor) -> torch.Tensor:
            found[site] = moved(values, "cpu")
            if len(found) == len(where):
                raise Stop
            return values

        return change

    with hooked(model, [(place, keep(site)) for site, place in where.items()]):
        forward(model, inputs)
    if missed := [site for site in where if site not in found]:
        raise ValueError(f"The site {missed[0]!r} does not run on every batch. Name another.")
    return found
