"""Watch one forward pass of a PyTorch model, operation by operation.

A "place" is an input or output of a module, where a hook could edit. The tensor at each place is
copied here, so that its users can be told from those that get the same values by another route.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tcrjax.models._streams import Graph, Lineage, union

from ._hooks import INPUT, OUTPUT, Place, call, float_tensors, hook, hooked, modules_of, replaced

MATRIX_PRODUCTS = "mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "_grouped_mm"
OTHER_PRODUCTS = "convolution", "mkldnn_rnn_layer", "_cudnn_rnn", "_int_mm", "_scaled_mm"
SUMS = "add", "sub", "addcmul", "lerp", "index_add", "scatter_add", "index_put"
PICKS = "index", "index_select", "gather"
COPIES = "clone", "_to_copy", "repeat", *PICKS
SHIFTS = "roll", "constant_pad_nd"  # of whole rows, as into windows
Axis = tuple[int, int]  # its size and stride, which every view of a storage shares


@dataclasses.dataclass(frozen=True)
class Value:
    """What is known of a storage.

    Attributes:
        learned: whether it is a parameter, or a copy of one.
        places: those that it has passed, and since which it has only been copied.
        axes: by axis, the places whose rows lie along it, or which axis of a parameter it is.
        picked: whether one of those copies chose rows, as a router does for an expert.
        written: false from its allocation until an operation of PyTorch fills it.
    """

    lineage: Lineage = Lineage()
    learned: bool = False
    places: tuple[str, ...] = ()
    axes: Mapping[Axis, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    picked: bool = False
    written: bool = True

    def along(self, tensor: torch.Tensor, axis: int) -> tuple[str, ...]:
        return self.axes.get((tensor.shape[axis], tensor.stride(axis)), ())


class Mark(NamedTuple):
    """A place as it was first passed. `earlier` are places that held the same rows before it."""

    node: int
    lineage: Lineage
    shape: torch.Size
    earlier: tuple[str, ...]
    picked: bool


class Product(NamedTuple):
    """Data times weights, in the module at `path`.

    Attributes:
        places: those whose rows it reads.
        weight: as "path.name[axis]", where that axis meets the rows. Empty if it is no parameter.
    """

    node: int
    operand: Lineage
    path: str
    places: tuple[str, ...]
    weight: str


class Flow(TorchDispatchMode):
    """The record of a pass. `data` are the tensors among `inputs` that are no mask or position."""

    def __init__(self, model: Any, inputs: Any, data: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.values = Graph(), WeakIdKeyDictionary()
        self.modules, self.stack = modules_of(model), [""]
        self.marks: dict[str, Mark] = {}  # in running order
        self.runs: collections.Counter[str] = collections.Counter()
        self.products: list[Product] = []
        self.others: dict[str, str] = {}  # for each place, its first use that is no product
        self.uses: dict[str, list[tuple[str, ...]]] = {}  # for each weight, what it multiplied
        self.touched: set[int] = set()  # the storages of the weights that had any use
        self.unseen = ""  # the first module to read what a kernel outside PyTorch wrote
        self.sources = {name: self.graph.source() for name in data}
        for name, tensor in data.items():
            self[tensor] = Value(self.sources[name])
        self._know_weights()
        # Inference mode would hide the products inside composite operations.
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            stack.enter_context(hooked(model, []))
            for (path, module), side in itertools.product(self.modules.items(), (INPUT, OUTPUT)):
                passing = functools.partial(self._passing, path, side)
                stack.enter_context(hook(module, side, passing, first=False))
            with self:
                output = call(model, inputs)
        self.outputs = {key: self[own] for key, own in float_tensors(output).items()}
        self.streams = self.graph.streams(union(self[own].lineage for own in _tensors(output)))

    def __getitem__(self, tensor: torch.Tensor) -> Value:
        return self.values.get(_storage(tensor), Value())

    def __setitem__(self, tensor: torch.Tensor, value: Value) -> None:
        self.values[_storage(tensor)] = value

    def is_idle(self, parameter: torch.Tensor) -> bool:
        return id(_storage(parameter)) not in self.touched

    def _know_weights(self) -> None:
        for path, module in self.modules.items():
            for name, own in module.named_parameters(recurse=False):
                axes = dict(self[own].axes)  # a tied weight has several names
                for index, axis in enumerate(zip(own.shape, own.stride(), strict=True)):
                    axes[axis] = *axes.get(axis, ()), f"{path}.{name}[{index}]".lstrip(".")
                self[own] = Value(learned=True, axes=axes)

    def _passing(self, path: str, side: str, value: Any) -> Any:
        if side == INPUT:
            self.stack.append(path)
        seen: dict[int, str] = {}
        for key, tensor in float_tensors(value).items():
            place = str(Place(path, side, key))
            if seen.setdefault(id(tensor), place) == place and tensor.ndim:
                value = replaced(value, tensor, self._mark(place, tensor))
        if side == OUTPUT:
            self.stack.pop()
        return value

    def _mark(self, place: str, tensor: torch.Tensor) -> torch.Tensor:
        self.runs[place] += 1
        old, node = self[tensor], self.graph.source().carried
        mark = Mark(node, old.lineage, tensor.shape, old.along(tensor, -1), old.picked)
        self.marks.setdefault(place, mark)
        if not old.lineage.carried:
            return tensor
        new = self[(copy := tensor.clone())]
        axes = {**new.axes, (copy.shape[-1], copy.stride(-1)): (*new.along(copy, -1), place)}
        lineage = old.lineage._replace(carried=old.lineage.carried | node)
        self[copy] = Value(lineage, new.learned, (*new.places, place), axes, old.picked)
        return copy

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name, given = function.overloadpacket.__name__.rstrip("_"), _tensors((args, kwargs))
        if "empty" in name:
            self[result] = Value(written=False)
        if not given or name.endswith("_like") or name.startswith("new_"):  # only a shape is used
            return result
        made = _tensors(result)
        self.touched.update(id(_storage(own)) for own in given if self[own].learned)
        if not function._schema.is_mutable:
            made = [own for own in made if _storage(own) is not _storage(given[0])]  # not views
            if made and name not in COPIES and not all(self[own].written for own in given):
                self.unseen = self.unseen or self.stack[-1] or "the model"
        if made and name in (*COPIES, *SHIFTS) and self._copy(name, given, made[0]):
            return result
        if made:
            self._compute(name, function.namespace != "aten", given, made)
        return result

    def _copy(self, name: str, given: list[torch.Tensor], copy: torch.Tensor) -> bool:
        """Whether it only copies or picks rows, and then its axes are known."""
        source, old = given[0], self[given[0]]
        if not (source.is_floating_point() and copy.is_floating_point()):
            return False
        if not old.lineage.carried and any(self[own].lineage.carried for own in given[1:]):
            return False  # an embedding
        axes = {
            (copy.shape[axis], copy.stride(axis)): old.along(source, axis)
            for axis in range(-min(source.ndim, copy.ndim), 0)
            if source.shape[axis] == copy.shape[axis] > 1
        }
        lineage = union(self[own].lineage for own in given)._replace(carried=old.lineage.carried)
        self[copy] = dataclasses.replace(
            old, lineage=lineage, axes=axes, picked=old.picked or name in PICKS
        )
        if name in SHIFTS:
            self._use(name, old)
        return True

    def _compute(self, name: str, custom: bool, given: list[Any], made: list[Any]) -> None:
        floats = [own for own in given if own.is_floating_point()]
        data = [own for own in floats if self[own].lineage.carried]
        fixed = [own for own in given if not self[own].lineage.carried]
        weights = [own for own in fixed if self[own].learned]
        whole = union(self[own].lineage for own in given)
        pair = floats[-2:]  # any before them is a bias
        are_data = [bool(self[own].lineage.carried) for own in pair]
        if (name in MATRIX_PRODUCTS or "grouped_mm" in name) and sorted(are_data) == [False, True]:
            side = are_data.index(True)
            axes = -1, -min(pair[1].ndim, 2)
            lineage = self._product(pair[side], axes[side], pair[1 - side], axes[1 - side])
            data = [own for own in data if own is not pair[side]]
            lineage = self.graph.add([lineage, *(self[own].lineage for own in data)])
        elif data and (custom or name in OTHER_PRODUCTS) and any(own.ndim > 1 for own in fixed):
            lineage = self._product(data.pop(0), 1 if name == "convolution" else -1, None, 0)
            self._used_otherwise(weights)
        else:
            self._used_otherwise(weights)
            if name in SUMS and len(data) > 1:
                lineage = self.graph.add([self[own].lineage for own in data])
            elif not data and whole.carried and made[0].is_floating_point():
                lineage = self.graph.source(whole)  # an embedding
            else:
                lineage = union(self[own].lineage for own in data or given)
        for own in data:
            self._use(name, self[own])
        for own in made:
            # Masks and the choices of a router carry no stream. Token ids do.
            carries = own.is_floating_point() or not (floats or own.dtype == torch.bool)
            kept = Lineage(lineage.carried if carries else 0, lineage.ancestors | whole.ancestors)
            self[own] = Value(union([kept, self[own].lineage]))

    def _product(self, rows: Any, axis: int, weight: Any, weight_axis: int) -> Lineage:
        value, path = self[rows], self.stack[-1]
        places, result = value.along(rows, axis), self.graph.product(value.lineage)
        names = () if weight is None else self[weight].along(weight, weight_axis)
        name = next((own for own in names if own.startswith(f"{path}.")), names[0] if names else "")
        self.products.append(Product(result.carried, value.lineage, path, places, name))
        self.uses.setdefault(name.partition("[")[0], []).append(places)
        crosswise = tuple(own for own in value.places if own not in places)
        self._use("a product across its rows", Value(places=crosswise))
        return result

    def _used_otherwise(self, weights: list[Any]) -> None:
        names = (name for own in weights for axis in self[own].axes.values() for name in axis)
        for name in {own.partition("[")[0] for own in names}:
            if name.startswith(self.stack[-1]):  # and not another name of a tied weight
                self.uses.setdefault(name, []).append(())

    def _use(self, name: str, value: Value) -> None:
        name = {"native_layer_norm": "layer_norm"}.get(name, name)
        for place in value.places:
            self.others.setdefault(place, f"`{name}` in {self.stack[-1] or 'the model'}")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
