"""Watch one forward pass of a PyTorch model, to learn its blocks, its sites and what reads them.

Class names cannot say whether a norm feeds a branch, the skip path or both. The flow of data can.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ._hooks import INPUT, READERS, forward, hooked, module_at

ADDITIONS = "add", "add_"


@dataclasses.dataclass
class Site:
    """`readers` are the linear layers that take its values, and `others` are all other uses."""

    name: str
    blocks_before: list[int]  # how many had ended, each time that it was hooked or read
    readers: list[str] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)
    on_skip_path: bool = False
    per_token: bool = True
    users: set[str] = dataclasses.field(default_factory=set)

    @property
    def obstacle(self) -> str:
        """Why an edit here cannot be written into weights; empty if it can."""
        if self.others:
            return f"its values also go to {self.others[0]}"
        return "" if self.readers else "no linear layer reads it"


def is_linear(module: torch.nn.Module) -> bool:
    """A plain linear layer, or GPT-2's, whose weight is transposed."""
    plain = type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "Conv1D"
    return plain and "weight" in dict(module.named_parameters(recurse=False))


def blocks_of(model: torch.nn.Module) -> list[str]:
    """The paths of the members of the largest list of modules."""

    def size(module: torch.nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    modules = dict(model.named_modules())
    lists = [path for path, own in modules.items() if isinstance(own, torch.nn.ModuleList)]
    largest = max(lists, key=lambda path: size(modules[path]), default=None)
    return [] if largest is None else [f"{largest}.{i}" for i in range(len(modules[largest]))]


def stream_sites(model: torch.nn.Module) -> list[str]:
    """The residual stream: what enters the first block, and what leaves each."""
    if not (blocks := blocks_of(model)):
        raise ValueError("The model has no list of blocks. Name its modules with `sites=`.")
    return [blocks[0] + INPUT, *blocks]


def survey(model: torch.nn.Module, inputs: Any, names: Sequence[str] | None) -> list[Site]:
    """The named sites, or by default what each branch of each block reads, in running order."""
    blocks = blocks_of(model)
    norms = [
        path
        for path, module in model.named_modules()
        if type(module).__name__.endswith(("LayerNorm", "RMSNorm"))
    ]
    watcher = _Watcher(model, blocks)
    sites = watcher.watch(inputs, norms if names is None else names)
    if names is None:
        inside = tuple(f"{block}." for block in blocks)
        sites = [own for site in sites if (own := _before_branch(site, inside))]
    if not sites and names is None:
        raise ValueError(
            "The model has no norm that feeds a branch of a block. Name its modules with `sites=`."
        )
    for name in names or [site.name.removesuffix(READERS) for site in sites]:
        if (runs := watcher.runs[name]) != 1:
            raise ValueError(
                f"The site {name!r} runs {runs} times in a forward pass, and a site must run once. "
                "Name another module with `sites=`."
            )
    return [_settled(site, model, watcher.calls) for site in sites]


def _before_branch(site: Site, inside: tuple[str, ...]) -> Site | None:
    read_inside = bool(site.readers) and all(path.startswith(inside) for path in site.readers)
    if site.on_skip_path:
        return dataclasses.replace(site, name=site.name + READERS) if read_inside else None
    used_inside = any(f"{path}.".startswith(inside) for path in site.users)
    return site if site.per_token and used_inside and site.name.startswith(inside) else None


def _settled(site: Site, model: torch.nn.Module, calls: collections.Counter[str]) -> Site:
    if site.name.endswith(READERS):
        if not site.readers:
            raise ValueError(f"No linear layer reads {site.name!r}. Drop {READERS!r}.")
        site.others, site.blocks_before = [], site.blocks_before[1:]
    elif not site.name.endswith(INPUT) and is_linear(module_at(model, site.name)):
        site.readers, site.others = [site.name], []  # the edit folds into the layer that writes it
    site.others += [f"{path}, which has other inputs" for path in site.readers if calls[path] > 1]
    return site


class _Watcher(TorchFunctionMode):
    """Follows each site's tensor, and the views of its rows, to the operations that use them."""

    def __init__(self, model: torch.nn.Module, blocks: Sequence[str]) -> None:
        super().__init__()
        self.model, self.blocks, self.done = model, set(blocks), 0
        self.sites: dict[str, Site] = {}
        self.held = WeakIdKeyDictionary()
        self.stack: list[tuple[str, torch.nn.Module]] = []
        self.runs: collections.Counter[str] = collections.Counter()
        self.calls: collections.Counter[str] = collections.Counter()

    def watch(self, inputs: Any, names: Sequence[str]) -> list[Site]:
        marks = [(name, functools.partial(self.mark, name)) for name in names]
        with hooked(self.model, marks), contextlib.ExitStack() as stack:
            for path, module in self.model.named_modules():
                enter, leave = (functools.partial(f, path) for f in (self.enter, self.leave))
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
            with self:
                output = forward(self.model, inputs)
        for site in self.held_in(output):
            site.others.append("the model's output")
        return list(self.sites.values())

    def enter(self, path: str, module: torch.nn.Module, _: Any) -> None:
        self.stack.append((path, module))
        self.calls[path] += 1

    def leave(self, path: str, *_: Any) -> None:
        self.stack.pop()
        self.done += path in self.blocks

    def mark(self, name: str, values: torch.Tensor) -> torch.Tensor:
        self.runs[name] += 1
        site = self.sites.setdefault(name, Site(name, [self.done], per_token=values.ndim < 4))
        values = values.view_as(values)
        self.held[values] = [*self.held.get(values, ()), site]
        return values

    def held_in(self, tree: Any) -> list[Site]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        return [site for tensor in tensors for site in self.held.get(tensor, ())]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name, sites = getattr(function, "__name__", "?"), self.held_in((args, kwargs))
        gives_tensor = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
        if not sites or not self.stack or not (gives_tensor or name == "__setitem__"):
            return result
        if args and _same_rows(name, args[0], result) and args[0] in self.held:
            self.held[result] = self.held[args[0]]
            return result
        path, module = self.stack[-1]
        for site in sites:
            site.users.add(path)
            if not is_linear(module):
                site.others.append(f"`{name}` in {path or 'the model'}")
                site.on_skip_path |= name in ADDITIONS
            elif path not in site.readers:
                site.readers.append(path)
                site.blocks_before.append(self.done)
        return result


def _same_rows(name: str, source: Any, result: Any) -> bool:
    """Whether an operation only copies, regroups or picks whole rows."""
    if not (isinstance(source, torch.Tensor) and isinstance(result, torch.Tensor)):
        return False
    if name.endswith("_") and not name.endswith("__"):  # in place
        return False
    if name in ("to", "float", "type_as", "contiguous", "clone"):
        return result.is_floating_point()
    shared = source.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()
    last = [(own.shape[-1:], own.stride()[-1:]) for own in (source, result)]
    return shared and last[0] == last[1] and not name.startswith("__i")
