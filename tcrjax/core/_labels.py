"""Encode one array of labels, so that its kind and classes survive tracing."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from ._compile import is_traced
from ._indexes import index_of
from ._inputs import as_array, as_numbers, check_count, first_row
from ._limits import check_classes
from ._origin import origin_of
from ._words import ANSWERS, MISSING_TEXT, class_key, is_gap, shown

Kind = Literal["classes", "continuous"]
Classes = tuple[Any, ...]

PADDING = -100  # PyTorch's and Hugging Face's label for "no label"
MANY_CLASSES, MOST_FLOAT_CLASSES = 100, 50
LONG_RUN, LATE_START = 20, 10


class AmbiguousLabelError(ValueError):
    """Labels that could be read in two ways. Files word the mend in their own terms."""

    def __init__(self, name: str, found: str, mend: str | None = None) -> None:
        super().__init__(name, found, mend)
        self.name, self.found, self.mend = name, found, mend

    def advice(self, classes: str, continuous: str) -> str:
        """The mend, given how to declare each kind."""
        if self.mend:
            return f"{self.mend} Or to keep every value as a class, write {classes}."
        return f"Say which: write {classes} or {continuous}."

    def __str__(self) -> str:
        ways = (f"`tcr.labels(values, kind={kind!r})`" for kind in ("classes", "continuous"))
        return f"`{self.name}` has {self.found}. {self.advice(*ways)}"


class Labels(eqx.Module):
    """Encoded labels, from `labels`. Index it like an array to take rows.

    Attributes:
        values: positions in `classes`, or the continuous values.
        known: false where a label is ignored; `None` if nothing is.
        classes: the class names in order; `None` for continuous labels.

    >>> tcr.labels(["b", "a", "b"])[1:].values.tolist()
    [0, 1]
    """

    values: Shaped[Array, "..."]
    known: Bool[Array, "..."] | None
    classes: Classes | None = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def decoded(self) -> np.ndarray:
        """Each label as it was given, and `None` where it is ignored."""
        values = np.asarray(self.values)
        found = np.array(self.classes, object)[values] if self.classes else values.astype(object)
        return found if self.known is None else np.where(self.known, found, np.array(None))

    def __getitem__(self, rows: Any) -> "Labels":
        def take(array: Any) -> Any:
            return (jnp.asarray(array) if is_traced(rows) else array)[rows]

        known = None if self.known is None else take(self.known)
        return dataclasses.replace(self, values=take(self.values), known=known)


def labels(
    values: Any,
    kind: Kind | None = None,
    num_classes: int | None = None,
    ignore: Any = None,
    *,
    classes: Sequence[Any] | None = None,
) -> Labels:
    """Encode labels as a pytree that is accepted wherever labels are, also under `jit`.

    Args:
        values: one label per row. Booleans, integers, text and floats of two values are classes,
            and other floats are continuous.
        kind: "classes" or "continuous", to overrule that. Values that could well be either, such
            as 1.0, 2.0 and 3.0, are refused without it.
        num_classes: declares the classes to be 0 to `num_classes - 1`. Traced integers need it.
        ignore: a label, or a list of labels, that means "unknown". `float("nan")` stands for any
            missing value. Such rows are masked for this concept alone.
        classes: declares the class names, when `values` might not hold them all.

    >>> encoded = tcr.labels(["cat", "dog", None, "cat"], ignore=float("nan"))
    >>> encoded.classes, encoded.known.tolist()
    (('cat', 'dog'), [True, True, False, True])
    """
    if kind not in (None, "classes", "continuous"):
        raise ValueError(f"`kind` must be 'classes' or 'continuous', but is {kind!r}.")
    if num_classes is not None:
        if classes is not None:
            raise ValueError("Give `num_classes` or `classes`, not both.")
        classes = range(check_count(num_classes, "num_classes"))
    if classes is not None and kind == "continuous":
        raise ValueError("Continuous labels have no classes. Drop `kind` or the class count.")
    encoded = encode(values, "values", kind, None if classes is None else tuple(classes), ignore)
    if (index := index_of(values)) is not None:
        object.__setattr__(encoded, "index", index)  # for `check_aligned`; no part of the pytree
    return encoded


def label_array(values: Any) -> Any:
    """Labels as an array, without NumPy turning a gap among integers or text into data."""
    gaps_need_objects = isinstance(values, list | tuple) or hasattr(values, "isna")
    plain = isinstance(getattr(values, "dtype", None), np.dtype)
    if gaps_need_objects and not plain and not is_traced(values):
        return np.asarray(values, dtype=object)
    array = as_array(values)
    return array if is_traced(array) else np.asarray(array)


def encode(
    values: Any,
    name: str,
    kind: Kind | None = None,
    classes: Classes | None = None,
    ignore: Any = None,
    used: Any = True,
    whole: bool | None = None,
) -> Labels:
    """`labels` for the argument called `name`. Rows where `used` is false may hold anything.

    Two floats are two classes only in the `whole` of one label, which by default is any vector.
    """
    if isinstance(values, Labels):
        return values
    array = label_array(values)
    ignored = [] if ignore is None else np.asarray(ignore, dtype=object).ravel().tolist()
    missing = None
    if not is_traced(array):
        array, missing = _find_missing(array, name)
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    continuous = kind == "continuous" or (kind is None and classes is None and floating)

    known: Any = None
    for label in ignored:
        gaps = array != array if missing is None else missing
        hit = gaps if _is_missing(label) else (array == label) & ~gaps
        known = ~hit if known is None else known & ~hit
    if missing is None:
        return _encode_traced(array, name, continuous, classes, known)

    wanted = np.broadcast_to(True if is_traced(used) else used, array.shape)
    wanted = wanted if known is None else wanted & known
    if array.dtype.kind in "if" and not continuous:
        missing = missing | (array == PADDING)
    # With traced weights a gap cannot be judged here; it becomes NaN unless its weight is 0.
    if (missing & wanted).any() and not is_traced(used):
        raise ValueError(
            f"`{name}` has a missing, infinite or padding label in {first_row(missing & wanted)}. "
            "Mend it, or mask such rows with `tcr.labels(values, ignore=...)`: `float('nan')` "
            f"names missing labels and {PADDING} names padding."
        )
    present = wanted & ~missing
    if kind is None and classes is None:
        found, count = np.unique(array[present]), int(present.sum())
        _refuse_ambiguous(found, count, name)
        whole = array.ndim == 1 if whole is None else whole
        if continuous and whole and len(found) == 2 <= count / 2:
            return encode(values, name, "classes", None, ignore, used)
    if continuous:
        array = as_numbers(array, name, keep_wide=True)
        array = np.where(missing, np.nan, array) if missing.any() else array
        far = origin_of(array.reshape(-1, *array.shape[1:][-1:] or (1,))) is not None
        return Labels(as_numbers(array, name, keep_wide=far), known, None)
    return _encode_classes(array, name, classes, known, present)


def _refuse_ambiguous(found: np.ndarray, rows: int, name: str) -> None:
    """The one rule for what needs a `kind`, from a label's distinct values in order."""
    if found.dtype.kind in "UT":
        spellings: dict[str, str] = {}
        keys = {word: class_key(word) for word in found.tolist()}
        answers = set(keys.values()) <= set(ANSWERS)
        for word, key in keys.items():
            if is_gap(word):
                gap = f"{shown(word)}, which may mean that a label is missing"
                raise AmbiguousLabelError(name, gap, "If so, name it in `ignore`.")
            if (other := spellings.setdefault(ANSWERS[key] if answers else key, word)) != word:
                both = f"{shown(other)} and {shown(word)}, which may be one class"
                raise AmbiguousLabelError(name, both, "If so, spell them alike.")
        return
    if len(found) < 3 or (found % 1).any():
        return
    first, last = int(found[0]), int(found[-1])
    if found.dtype.kind in "iu":  # a long run that does not start where class numbers do, as ages
        unclear = len(found) > LONG_RUN and first >= LATE_START and last - first < 2 * len(found)
    else:
        numbering = first in (0, 1) and last - first + 1 == len(found)
        unclear = len(found) <= rows / 2 and (len(found) <= MOST_FLOAT_CLASSES or numbering)
    if unclear:
        span = f"{len(found)} whole values from {found[0]} to {found[-1]}"
        raise AmbiguousLabelError(name, f"{span}, which may be classes or a quantity")


def _is_missing(label: Any) -> bool:
    if isinstance(label, str):
        return label.strip() in MISSING_TEXT
    return not isinstance(label, numbers.Real | np.bool_ | bytes) or not np.isfinite(float(label))


def _find_missing(array: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The labels in one NumPy type, and where they are missing."""
    if array.dtype.kind == "S":
        array = np.strings.decode(array, "utf-8")
    if array.dtype.kind in "UT":
        return array, np.isin(np.strings.strip(array), MISSING_TEXT)
    if array.dtype.kind != "O":
        return array, ~np.isfinite(array)
    items = [item.item() if getattr(item, "shape", None) == () else item for item in array.flat]
    items = [item.decode() if isinstance(item, bytes) else item for item in items]
    if any(np.ndim(item) for item in items if not isinstance(item, str | numbers.Real)):
        raise ValueError(f"`{name}` has rows of unequal length. Give one label per row.")
    missing = np.array([_is_missing(item) for item in items], bool)
    present = np.array([item for item, gap in zip(items, missing, strict=True) if not gap])
    typed = np.zeros(array.size, present.dtype)
    typed[~missing] = present
    return typed.reshape(array.shape), missing.reshape(array.shape)


def _encode_classes(
    array: np.ndarray, name: str, classes: Classes | None, known: Any, wanted: np.ndarray
) -> Labels:
    found, positions = np.unique(array[wanted], return_inverse=True)
    names = [
        int(own) if isinstance(own, bool | float) and own % 1 == 0 else own
        for own in found.tolist()
    ]
    if classes is None:
        if len(names) > max(MANY_CLASSES, len(positions) / 2):
            raise ValueError(
                f"`{name}` has {len(names)} classes in {len(positions)} rows, like an identifier "
                "or a measurement. If it is a quantity, use `tcr.labels(..., kind='continuous')`."
            )
        classes = (0, 1) if array.dtype == bool else tuple(names)
    if not classes:
        raise ValueError(f"`{name}` has no labelled rows. Give at least one.")
    check_classes(len(classes), name)
    lookup = {label: code for code, label in enumerate(classes)}
    codes: Any = np.full(array.shape, -1, np.int32)
    codes[wanted] = np.array([lookup.get(label, -1) for label in names], np.int32)[positions]
    unknown = wanted & (codes < 0)
    if unknown.any():
        raise ValueError(
            f"`{name}` has the label {array[unknown][0].item()!r} in {first_row(unknown)}, "
            f"which is not one of its {len(classes)} classes. Add the class, or `ignore` it. An "
            "eraser that takes labels must be fitted again, with rows of the new class."
        )
    return Labels(codes, known, classes)


def _encode_traced(
    array: Array, name: str, continuous: bool, classes: Classes | None, known: Any
) -> Labels:
    if continuous:
        return Labels(as_numbers(array, name), known, None)
    if classes is None and array.dtype != bool:
        raise ValueError(
            f"`{name}` holds traced class labels, whose count cannot be read. Pass "
            f"`tcr.labels({name}, num_classes=K)`, or encode them before `jit` or `vmap`."
        )
    classes = classes or (0, 1)
    check_classes(len(classes), name)
    matches = array[..., None] == jnp.expand_dims(np.array(classes), range(array.ndim))
    return Labels(jnp.where(matches.any(-1), matches.argmax(-1), -1), known, classes)
