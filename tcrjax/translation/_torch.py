"""A transform as a PyTorch module, translated from the program that JAX traces of its `apply`.

No stage's formula is written here, so a new stage needs at most a new line in `_operations`.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tcrjax.editing import Transform

from ._replay import as_traced, called, replay

SAME_NAME = (
    "abs", "add", "ceil", "cos", "div", "eq", "erf", "exp", "expm1", "floor", "ge", "gt", "le",
    "log", "log1p", "lt", "mul", "ne", "neg", "pow", "rsqrt", "sign", "sin", "sqrt", "square",
    "sub", "tanh",
)  # fmt: skip
PRODUCTS = "matmul", "mm", "addmm", "linear", "einsum"
KEEP_TYPE = (
    "The eraser's arrays were cast to another type, and rounded ones no longer erase. Add it to "
    "the model after casting that: it takes rows of any float type as it is."
)


def to_torch(transform: Transform) -> Any:
    """A `torch.fx.GraphModule` with the same outputs, which refers to nothing but PyTorch."""
    try:
        import torch
    except ImportError as error:
        raise ValueError("This needs PyTorch. Install the extra 'tcrjax[embed]'.") from error
    *stack, width = transform.widths
    if stack:
        raise ValueError("A stack of erasers is no one module. Take one of them.")
    floats = (leaf.dtype for leaf in jax.tree.leaves(transform) if leaf.dtype.kind == "f")
    dtype = np.result_type(np.float32, *floats)
    shape = jax.export.symbolic_shape(f"rows, {width}")
    apply: Any = transform.apply
    types = [jax.ShapeDtypeStruct(shape, dtype)]
    if takes_classes := bool(getattr(transform, "class_ids", None)):
        apply = transform.apply_by_id  # type: ignore[attr-defined]
        types.append(jax.ShapeDtypeStruct(shape[:1], np.int32))
    program = jax.make_jaxpr(lambda *inputs: apply(*inputs))(*types)

    writer = _Writer(torch)
    features: Any = torch.fx.Proxy(writer.graph.placeholder("features"), writer.tracer)
    inputs = []
    if takes_classes:
        classes: Any = torch.fx.Proxy(writer.graph.placeholder("classes"), writer.tracer)
        inputs.append(classes.reshape(-1))
    rows = features.reshape(-1, width).to(_dtype(torch, dtype))
    writer.rows = rows.size(0)
    (edited,) = map(writer.tensor, replay(program, [rows, *inputs], writer.step))
    edited = edited.reshape(features.shape[:-1] + program.out_avals[0].shape[-1:])
    writer.graph.output(edited.to(features.dtype).node)
    return torch.fx.GraphModule(writer.root, writer.graph, "Eraser")


def usable_with_tensors(array: Any) -> Any:
    """The same array. If it is NumPy's, PyTorch's operators then accept it beside a tensor."""
    return array.view(_Operand) if isinstance(array, np.ndarray) else array


class _Operand(np.ndarray):
    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        """Products are made in float64, and then rounded to the tensor's type, or to float32."""
        import torch

        operands = args, kwargs or {}
        tensors = [own for own in jax.tree.leaves(operands) if torch.is_tensor(own)]
        like = tensors[0] if tensors else torch.ones(0)
        kept = torch.promote_types(like.dtype, torch.float32)
        product = function.__name__.strip("_") in PRODUCTS

        def converted(own: Any) -> Any:
            if isinstance(own, cls):
                own = torch.tensor(np.asarray(own), device=like.device)
                return own if product else own.to(kept)
            return own.double() if product and torch.is_tensor(own) else own

        args, kwargs = jax.tree.map(converted, operands)
        result = function(*args, **kwargs)
        return result.to(kept) if product else result


def _dtype(torch: Any, dtype: Any) -> Any:
    return getattr(torch, np.dtype(dtype).name)


class _Writer:
    """Adds a JAX program to a graph. What does not depend on the rows becomes a buffer."""

    def __init__(self, torch: Any) -> None:
        self.torch, self.root, self.graph = torch, torch.nn.Module(), torch.fx.Graph()
        self.tracer = torch.fx.proxy.GraphAppendingTracer(self.graph)
        self.operations = _operations(torch, self.sizes)
        self.buffers: dict[int, tuple[Any, Any]] = {}
        self.rows: Any = None
        self.guarded = False

    def sizes(self, shape: Any) -> list[Any]:
        return [self.rows if jax.export.is_symbolic_dim(size) else size for size in shape]

    def tensor(self, value: Any) -> Any:
        if isinstance(value, self.torch.fx.Proxy):
            return value
        if id(value) not in self.buffers:
            name = f"array_{len(self.buffers)}"
            self.root.register_buffer(name, self.torch.from_numpy(np.array(value)))
            proxy = self.torch.fx.Proxy(self.graph.get_attr(name), self.tracer)
            if (held := getattr(self.root, name)).is_floating_point() and not self.guarded:
                self.torch._assert(proxy.dtype == held.dtype, KEEP_TYPE)
                self.guarded = True
            self.buffers[id(value)] = value, proxy  # holding the value keeps its id its own
        return self.buffers[id(value)][1]

    def step(self, step: Any, inputs: list[Any]) -> list[Any]:
        name, settings = step.primitive.name, step.params
        if (inner := called(step)) is not None:
            return replay(inner, inputs, self.step)
        sizes = [size for result in step.outvars for size in result.aval.shape]
        if not any(map(jax.export.is_symbolic_dim, sizes)) and not any(
            isinstance(value, self.torch.fx.Proxy) for value in inputs
        ):
            return as_traced(step, inputs)
        if name not in self.operations:
            raise ValueError(
                f"This eraser uses JAX's {name!r}, which tcrjax cannot translate to PyTorch. "
                "Apply it in JAX, or with `tcrjax apply`."
            )
        shapes = [variable.aval.shape for variable in step.invars]
        return [self.operations[name](*map(self.tensor, inputs), **settings, operand_shapes=shapes)]


def _operations(torch: Any, sizes: Callable[[Any], list[Any]]) -> dict[str, Callable[..., Any]]:
    """For each of JAX's primitives, the same in PyTorch, from its operands and settings."""

    def plain(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands, **_: function(*operands)

    def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, axes, **_: function(x, list(axes))

    def position(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, axes, index_dtype, **_: function(x, *axes).to(_dtype(torch, index_dtype))

    def broadcast(x: Any, shape: Any, broadcast_dimensions: Any, **more: Any) -> Any:
        own = dict(zip(broadcast_dimensions, more["operand_shapes"][0], strict=True))
        return x.reshape(sizes(own.get(axis, 1) for axis in range(len(shape)))).expand(sizes(shape))

    def product(a: Any, b: Any, dimension_numbers: Any, operand_shapes: Any, **_: Any) -> Any:
        ranks = tuple(map(len, operand_shapes))
        if (ranks, dimension_numbers) == ((2, 2), (((1,), (0,)), ((), ()))):
            return a @ b
        (summed_a, summed_b), (shared_a, shared_b) = dimension_numbers
        left, right = list("abcdefgh"[: ranks[0]]), list("ijklmnop"[: ranks[1]])
        for mine, theirs in zip((*summed_a, *shared_a), (*summed_b, *shared_b), strict=True):
            right[theirs] = left[mine]
        free = [axis for axis in left + right if (left + right).count(axis) == 1]
        kept = [left[axis] for axis in shared_a] + free
        return torch.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)

    def cut(x: Any, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
        steps = strides or [1] * len(start_indices)
        return x[tuple(map(slice, start_indices, sizes(limit_indices), steps))]

    other_name = {
        "and": operator.and_,
        "or": operator.or_,
        "not": operator.invert,
        "max": torch.maximum,
        "min": torch.minimum,
        "rem": torch.fmod,
        "logistic": torch.sigmoid,
        "erfc": lambda x: 1 - torch.erf(x),  # ONNX has no erfc
        "is_finite": torch.isfinite,
        "stop_gradient": lambda x: x.detach(),
        "copy": lambda x: x,
    }
    functions = {name: getattr(torch, name) for name in SAME_NAME} | other_name
    return {name: plain(function) for name, function in functions.items()} | {
        "argmax": position(torch.argmax),
        "argmin": position(torch.argmin),
        "broadcast_in_dim": broadcast,
        "concatenate": lambda *parts, dimension, **_: torch.cat(parts, dimension),
        "convert_element_type": lambda x, new_dtype, **_: x.to(_dtype(torch, new_dtype)),
        "dot_general": product,
        "integer_pow": lambda x, y, **_: x**y,
        "reduce_max": reduction(torch.amax),
        "reduce_min": reduction(torch.amin),
        "reduce_sum": reduction(torch.sum),
        "reshape": lambda x, new_sizes, **_: x.reshape(
            [-1 if jax.export.is_symbolic_dim(size) else size for size in new_sizes]
        ),
        "select_n": lambda which, no, yes, **_: torch.where(which.bool(), yes, no),
        "slice": cut,
        "squeeze": lambda x, dimensions, **_: x.squeeze(dimensions),
        "transpose": lambda x, permutation, **_: x.permute(permutation),
    }
