"""Turn what users pass into arrays, and refuse what is wrong with a message that names it."""

import numbers
from collections.abc import Iterator
from os import PathLike
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jaxtyping import Array, Float, PRNGKeyArray

from ._compile import is_traced
from ._host import fits_host
from ._origin import Origin, check_narrowing, is_wide, less, origin_of

T = TypeVar("T")

# Beyond these magnitudes the squares in a float32 covariance overflow or vanish.
LARGEST, SMALLEST = 1e16, 1e-14
ROWS_SEEN = 64
SENTINEL, TAIL = 1_000_000, 1000  # multiples of the usual size of a column's values
LIGHT = 0.1  # the typical weight of a row
SAVED_BFLOAT16 = np.dtype("V2")  # what `np.save` and `np.load` make of bfloat16


def as_array(values: Any) -> Any:
    """A JAX array or a CUDA tensor as JAX's, and anything else (a list, pandas) as NumPy's."""
    if isinstance(values, jax.Array):
        return values if is_traced(values) else _on_automatic_mesh(values)
    if hasattr(values, "detach"):
        tensor = values.detach()
        if getattr(tensor, "is_cuda", False) and jax.default_backend() == "gpu":
            return jax.dlpack.from_dlpack(tensor.contiguous())  # it stays on the card
        tensor = tensor.cpu() if hasattr(tensor, "cpu") else tensor
        if str(tensor.dtype) == "torch.bfloat16":  # which NumPy cannot take from PyTorch
            return tensor.float().numpy().astype(jnp.bfloat16)
        return tensor.numpy()
    if isinstance(values, list | tuple) and is_traced(values):
        return jnp.asarray(values)
    if hasattr(type(values), "recordmask") and values.mask.any():  # NumPy would drop the mask
        raise ValueError(
            "A masked array's mask is not read. Give its masked rows `weights` of 0, or fill "
            "masked labels with a value that `tcr.labels(..., ignore=)` names."
        )
    array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)  # SciPy's sparse
    return array.view(jnp.bfloat16) if array.dtype == SAVED_BFLOAT16 else array


def _on_automatic_mesh(array: Array) -> Array:
    """The same shards, for the compiler to follow. `jax.make_mesh` would have us annotate loops."""
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return array
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(array, NamedSharding(mesh, sharding.spec))


def as_numbers(values: Any, name: str, keep_wide: bool = False) -> Any:
    """A real array in a float type that JAX will keep; integers become floats.

    With `keep_wide`, NumPy's float64 and long integers stay as they are.
    """
    array = _stacked(as_array(values), name)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError(f"`{name}` is complex. Pass its real and imaginary parts as columns.")
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if floating else float)
    if isinstance(values, str):
        raise ValueError(f"`{name}` must be a number, but is {values!r}.")
    if isinstance(values, eqx.Module) and not callable(values):
        raise ValueError(f"`{name}` cannot be {type(values).__name__} here. Pass an array.")
    if callable(values):
        raise ValueError(
            f"`{name}` must be an array, not {type(values).__name__}. Pass its output."
        )
    if keep_wide and is_wide(array):
        return array
    try:
        with np.errstate(over="ignore"):
            if keep_wide and array.dtype == object:
                return array.astype(float)
            return array if array.dtype == dtype else array.astype(dtype)
    except (TypeError, ValueError) as error:
        mend = " To have text columns encoded, pass a data frame." if name == "features" else ""
        raise ValueError(f"`{name}` must hold only numbers, but {error}.{mend}") from error


def centred(values: Any, name: str = "features") -> tuple[Any, Origin | None]:
    """The values less their `origin_of`, and that origin. Most come back unchanged, with `None`."""
    if callable(getattr(values, "centred", None)):  # `Moments`
        return values.centred()
    dense = hasattr(values, "dtype") and not hasattr(values, "toarray")
    if not (dense or isinstance(values, list | tuple)) or isinstance(values, jax.Array):
        return values, None
    if str(getattr(values, "dtype", "")).endswith(("float32", "float16")):
        return values, None
    origin = origin_of(array := as_numbers(values, name, keep_wide=True))
    return (values, None) if origin is None else (less(array, origin), origin)


def _stacked(array: Any, name: str) -> Any:
    """A column whose cells are vectors, as pandas holds embeddings, as a matrix."""
    if array.dtype != object or array.ndim != 1 or not len(array) or not np.ndim(array[0]):
        return array
    cells = list(map(as_array, array))
    if (odd := np.array([cell.shape != cells[0].shape for cell in cells])).any():
        raise ValueError(
            f"`{name}` has shape {cells[odd.argmax()].shape} in {first_row(odd)}, and "
            f"{cells[0].shape} in row 0. Give every row a vector of one length."
        )
    return np.stack(cells)


def widen(array: Array) -> Float[Array, "..."]:
    """The array in float32 or wider."""
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def cast_like(tree: T, features: Array) -> T:
    """Settings or fresh parameters in the features' float type."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, features.dtype), tree)


def first_row(flags: Any, start: int = 0) -> str:
    """The position of the first true flag, as a message would name it, counted from `start`."""
    first, *rest = np.argwhere(np.asarray(flags))[0].tolist()
    position = (start + first, *rest)
    return f"row {position[0] if len(position) == 1 else position}"


def check_finite(array: Any, name: str, used: Any = True, start: int = 0) -> None:
    """Refuse a concrete `(..., d)` array if a used row holds NaN or infinity."""
    if is_traced(array, used):
        return
    array = np.asarray(array) if fits_host(array) else array
    with jax.ensure_compile_time_eval():
        broken = ~array.__array_namespace__().isfinite(array).all(-1) & used
        if broken.any():
            raise ValueError(
                f"`{name}` has NaN or infinity in {first_row(np.atleast_1d(broken), start)}. "
                "Mend or drop that row."
            )


def _peak(features: Any) -> float:
    """The largest magnitude. It is not finite if some value is not."""
    if isinstance(features, jax.Array):
        return float(_device_peak(features))
    return float(np.maximum(features.max(), -features.min()))


@jax.jit
def _device_peak(features: Array) -> Float[Array, ""]:
    return jnp.abs(features).max() + 0 * features.sum()  # a large `max` skips NaN on a CPU


def check_range(features: Any, name: str, used: Any = True, start: int = 0) -> None:
    """Refuse concrete features that are not finite, or whose covariance float32 cannot hold."""
    if is_traced(features, used) or features.dtype != jnp.float32:
        check_finite(features, name, used, start)
        return
    features = np.asarray(features) if fits_host(features) else features
    with jax.ensure_compile_time_eval():
        # One number clears nearly every input, and moves no rows between devices.
        if not (np.all(used) and np.isfinite(peak := _peak(features))):
            check_finite(features, name, used, start)
            peak = np.maximum(features.max(-1), -features.min(-1)).max(where=used, initial=0)
    if peak > LARGEST or 0 < peak < SMALLEST:
        raise ValueError(
            f"`{name}` peaks at {peak:.1e}, outside the {SMALLEST:g} to {LARGEST:g} that float32 "
            "statistics can hold. Rescale it."
        )
    _refuse_sentinels(features, used, peak, name)


def _refuse_sentinels(features: Any, used: Any, peak: float, name: str) -> None:
    """With a code such as 99999999 in several columns, their difference passes for rounding."""
    if not isinstance(features, np.ndarray) or features.ndim < 2 or peak < SENTINEL:
        return
    width = features.shape[-1]
    first = np.sort(np.abs(features[:ROWS_SEEN].reshape(-1, width)[:ROWS_SEEN]), axis=0)
    middle = (len(first) - 1 + (first == 0).sum(axis=0)) // 2  # of the values that are not 0
    usual = first[middle, np.arange(width)].astype(float)
    suspects = np.flatnonzero((usual > 0) & (SENTINEL * usual < peak))
    if len(suspects) < 2:
        return
    sizes = np.abs(features[..., suspects][np.broadcast_to(used, features.shape[:-1])])
    far = sizes > SENTINEL * usual[suspects]
    far &= ~(~far & (sizes > TAIL * usual[suspects])).any(axis=0)  # a long tail leaves no gap
    if (far.sum(axis=1) > 1).any():
        one, other = suspects[far[far.sum(axis=1).argmax()]][:2]
        raise ValueError(
            f"Columns {one} and {other} of `{name}` share rows whose values are over {SENTINEL:,} "
            "times their usual size, which hides what the other rows hold there. If that is a code "
            "for a missing value, fill those cells. Otherwise drop those rows."
        )


def as_features(features: Any, name: str = "features", keep_wide: bool = False) -> Any:
    if isinstance(features, str | PathLike):
        raise ValueError(f'`{name}` is a path. Pass its rows, as `np.load(path, mmap_mode="r")`.')
    if isinstance(features, Iterator):
        raise ValueError(
            f"`{name}` is an iterator. Stack its rows, or `merge` the `moments` of its batches."
        )
    array = as_numbers(features, name, keep_wide=True)
    if array.ndim < 2 or 0 in array.shape:
        raise ValueError(
            f"`{name}` must have shape (rows..., width) and not be empty, but has {array.shape}. "
            f"A single column is `{name}[:, None]`."
        )
    if keep_wide or not is_wide(array):
        return array
    check_narrowing(array, name)
    return as_numbers(array, name)


def spread_over(array: Any, rows: tuple[int, ...], name: str, trailing: int = 0) -> Any:
    """Broadcast per-row values to `rows`; a value per sequence covers all of its tokens."""
    split = array.ndim - trailing
    own, tail = array.shape[:split], array.shape[split:]
    padded = own + (1,) * (len(rows) - len(own))
    tokens_fit = all(size in (1, full) for size, full in zip(padded[1:], rows[1:], strict=False))
    if len(padded) != len(rows) or own[:1] != rows[:1] or not tokens_fit:
        raise ValueError(
            f"`{name}` has shape {array.shape}, but the features have rows of shape {rows}. "
            "Give one entry per row."
        )
    if own == rows:
        return array
    return array.__array_namespace__().broadcast_to(array.reshape(padded + tail), rows + tail)


def as_weights(weights: Any, rows: tuple[int, ...]) -> Any:
    """One non-negative weight per row; `None` gives ones."""
    if weights is None:
        return np.ones(rows, np.float32)
    array = as_numbers(weights, "weights")
    if is_traced(array):
        return spread_over(array, rows, "weights")
    array = spread_over(np.asarray(array), rows, "weights")
    wrong = ~(np.isfinite(array) & (array >= 0))
    if wrong.any():
        raise ValueError(f"`weights` must be finite and at least 0, but {first_row(wrong)} is not.")
    if not array.any():
        raise ValueError("`weights` are all 0, which leaves no rows. Give some a positive weight.")
    return array


def check_weights_count(weights: Any, counted_by: str) -> None:
    """For whatever takes the weights' sum for the number of rows."""
    if is_traced(weights):
        return
    weights = np.asarray(weights, float)
    if (weights**2).sum() < LIGHT * weights.sum():
        raise ValueError(
            f"{counted_by} counts rows by `weights`, which add up to only {weights.sum():.3g}. "
            "Scale them to a mean of 1."
        )


def as_setting(
    value: Any, name: str, least: float = 0.0, most: float = np.inf, *, strict: bool = False
) -> Any:
    """A numeric setting as an array, so that a new value does not recompile.

    A concrete value must be finite and lie in `[least, most]`, and above `least` if `strict`.
    """
    if is_traced(value):
        return value
    array = np.asarray(as_numbers(value, name))
    above = array > least if strict else array >= least
    if not np.all(np.isfinite(array) & above & (array <= most)):
        lower = f" and {'above' if strict else 'at least'} {least:g}" if least > -np.inf else ""
        upper = f" and at most {most:g}" if most < np.inf else ""
        raise ValueError(f"`{name}` must be finite{lower}{upper}, but is {value}.")
    return array


def as_settings(**values: Any) -> dict[str, Any]:
    """`as_setting` for several, by name, that need only be at least 0."""
    return {name: as_setting(value, name) for name, value in values.items()}


def as_scalar(value: Any, name: str, *bounds: float, strict: bool = False) -> Any:
    """`as_setting`, for one number."""
    if np.ndim(value):
        raise ValueError(f"`{name}` must be one number. To try several, make a call for each.")
    return as_setting(value, name, *bounds, strict=strict)


def check_count(value: Any, name: str, least: int = 1) -> int:
    """A setting that fixes a shape, and so cannot be traced."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a plain integer of at least {least}, but is {value}.")
    return int(value)


def require_key(key: Any, caller: str) -> PRNGKeyArray:
    if not isinstance(key, jax.Array | np.ndarray):
        raise ValueError(f"`{caller}` is random and needs a `key`. Pass `key=jax.random.key(0)`.")
    return key  # type: ignore[return-value]


def require_concrete(caller: str | None, *arguments: Any) -> None:
    if is_traced(arguments):
        subject = f"`{caller}`" if caller else "This function"
        raise ValueError(f"{subject} runs on the host. Call it outside `jit` and `vmap`.")


def seed_of(key: Any, caller: str) -> int:
    """A seed for the host's random numbers. No key is that of seed 0. It compiles nothing."""
    if key is None:
        return 0
    require_concrete(caller, key)
    seed = 0
    for word in np.asarray(jax.random.key_data(require_key(key, caller))).ravel().tolist():
        seed = (seed * 1_000_003 + word) % 2**32
    return seed
