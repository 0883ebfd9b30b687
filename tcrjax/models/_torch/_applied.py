"""Keep edits on for the length of a block, and raise wherever one would be missed."""

import contextlib
import functools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ._hooks import OUTPUT, Change, Place, hook, hooked, modules_of

CHECKPOINTING = "torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing"
SAME_BLOCK = (
    "With gradient checkpointing, `backward()` runs the layers again, so it must see the same "
    "edits as the forward pass. Put both inside `applied`, or both outside, or train the model "
    "that `fold` gives."
)


class _Block:
    """What has happened since a block began."""

    def __init__(self, places: Sequence[str]) -> None:
        self.waiting, self.open, self.checkpointed = dict.fromkeys(places), True, False
        self.first_node = torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]

    def edit(self, place: str, change: Change, values: torch.Tensor) -> torch.Tensor:
        self.waiting.pop(place, None)
        node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        if node is not None and node._sequence_nr() < self.first_node:
            raise ValueError(SAME_BLOCK)
        frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        self.checkpointed |= any(name.startswith(CHECKPOINTING) for name in frames)
        return change(values)

    def after(self, children: Sequence[str], output: Any) -> None:
        """For a module that holds edits, of which `children` are in its own submodules."""
        if not self.open:  # a copy of the model keeps its hooks
            return
        self.require(children)
        for leaf in tree_leaves(output) if self.checkpointed else ():
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self.before_backward)

    def before_backward(self, _: Any) -> None:
        if not self.open:
            raise ValueError(SAME_BLOCK)

    def require(self, places: Sequence[str]) -> None:
        if missed := [place for place in places if place in self.waiting]:
            raise ValueError(
                f"The model ran without calling the module of {missed[0]!r}, so that edit was not "
                "made. Turn off fused kernels, call `model(...)` and not `model.forward(...)`, or "
                "use the model that `fold` gives."
            )


def _caller(path: str, modules: Mapping[str, Any]) -> str:
    """The module that holds this one. A list of blocks is never called itself."""
    parent = path.rpartition(".")[0]
    is_list = isinstance(modules.get(parent), torch.nn.ModuleList | torch.nn.ModuleDict)
    return _caller(parent, modules) if parent and is_list else parent


@contextlib.contextmanager
def applied(model: torch.nn.Module, changes: Sequence[tuple[str, Change]]) -> Iterator[None]:
    paths = {place: Place.of(place).path for place, _ in changes}
    block = _Block(list(paths))
    edits = [(place, functools.partial(block.edit, place, change)) for place, change in changes]
    with hooked(model, edits), contextlib.ExitStack() as stack:
        stack.callback(setattr, block, "open", False)
        modules = modules_of(model)
        parents = {place: _caller(path, modules) for place, path in paths.items()}
        for path, module in modules.items():
            if not path or any(own.startswith(f"{path}.") for own in paths.values()):
                children = [place for place, parent in parents.items() if parent == path]
                after = functools.partial(block.after, children)
                stack.enter_context(hook(module, OUTPUT, after, first=False))
        yield
    if len(block.waiting) < len(paths):  # the model's own output has no parent to notice
        block.require([place for place, path in paths.items() if not path])
