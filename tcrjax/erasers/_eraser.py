"""The fitted eraser that every method returns."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Concepts,
    Grid,
    Origin,
    Sample,
    Shown,
    as_concepts,
    as_features,
    as_sample,
    check_aligned,
    few,
    hosted,
    is_traced,
    precise,
    settings_text,
    status_of,
    widen,
    xp,
)
from tcrjax.editing import (
    Affine,
    Chain,
    Noise,
    NoisyLinear,
    Scale,
    Shift,
    Transform,
    between_shifts,
    call_shifted,
    is_shifted,
    joined,
    numpy_view,
)
from tcrjax.numerics import LARGE_ROUNDING_ERROR, labels_only, lazy_features, on_disk
from tcrjax.translation import to_torch, usable_with_tensors

from ._catalogue import CATALOGUE, Plan
from ._cautions import check_edit
from ._labelled import LabelledStage, apply_by_id, apply_labelled, class_ids
from ._provenance import Judgement, Recipe


class Eraser(Shown, Transform):
    """A fitted eraser. Call it on features of shape (..., d), with no labels unless `needs_label`.

    Attributes:
        stages: the transforms that it applies in turn.
        settings: the numeric settings that it was fitted with, by name.
        history: the training loss at each step; `None` for a closed form. For `inlp` and `rlace`
            it holds their `probe_scores`.
        status: a `Status` code.
        method: its name, such as "leace" or "tcr-dis+leace".
        encoding: the columns of the data frame or table that fitted it; `None` after an array.
        judgement: what `fit` found of it on test rows; `None` if it was not judged.
        recipe: how `tcrjax embed` made the rows that fitted it; `None` if they came from elsewhere.

    >>> eraser = tcr.erasers.leace(features, concept)
    >>> eraser.method, eraser(features[:5]).shape
    ('leace', (5, 4))
    """

    stages: tuple[Transform, ...]
    settings: dict[str, Array]
    history: Float[Array, "steps"] | None
    status: Int[Array, ""]
    method: str = eqx.field(static=True)
    judgement: Judgement | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    recipe: Recipe | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    @property
    def widths(self) -> tuple[int, ...]:
        return (*self.status.shape, self.stages[0].widths[-1])

    @property
    def portable(self) -> bool:
        return all(stage.portable for stage in self.stages)

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        edited = rows
        for stage in self.stages:
            edited = stage.continued(edited, rows)
        return edited

    @property
    def has_secret(self) -> bool:
        """Whether it adds noise, which anyone who holds the eraser can take off again."""
        return any(isinstance(stage, Noise | NoisyLinear) for stage in self.stages)

    @property
    def miss(self) -> str | None:
        """Why its output is not safe to pass on, if it missed its budget or its noise is public."""
        if any(isinstance(stage, Noise) for stage in self.stages):
            return (
                "This eraser's noise has a public seed, so anyone can take it off. Fit the eraser "
                "again, which draws a secret one."
            )
        return self.judgement.miss if self.judgement else None

    @property
    def needs_label(self) -> bool:
        """Whether it is called as `eraser(features, concept)`, with each row's true label."""
        return any(isinstance(stage, LabelledStage) for stage in self.stages)

    @property
    def class_ids(self) -> dict[Any, int]:
        """If it takes one label with classes, the integer by which an export takes each class.

        That is the class itself if all are integers, and otherwise its position.

        >>> tcr.erasers.oracle_leace(features, np.array(["en", "de"])[concept]).class_ids
        {'de': 0, 'en': 1}
        """
        return class_ids(self.stages)

    def apply_by_id(self, rows: Float[Array, "n d"], ids: Int[Array, "n"]) -> Float[Array, "n e"]:
        """`apply`, with each row's entry in `class_ids`. Any other integer gives a row of NaN."""
        return apply_by_id(self.stages, rows, ids)

    def __call__(self, features: Any, concept: Any = None) -> Float[Array, "... e"]:
        if concept is None:
            return super().__call__(features)
        if not self.needs_label:
            raise ValueError(f"{self.method} takes no labels. Call it on the features alone.")
        check_aligned(features=features, concept=concept)
        if is_shifted(self) and not is_traced(self, features):
            return call_shifted(self, features, concept)
        return apply_labelled(self.stages, self._checked(features), concept)

    def _checked(self, features: Any, keep_wide: bool = False) -> Any:
        # Rounding to 16 bits can undo an edit, so narrower rows come back as float32.
        features = super()._checked(features, keep_wide)
        return features if features.dtype.itemsize >= 4 else widen(features)

    def about(self, origin: Origin | None) -> "Eraser":
        """This eraser, which was fitted on rows less `origin`, for the rows themselves."""
        if origin is None:
            return self
        restores = not isinstance(self.stages[0], Scale)  # those give coordinates of their own
        return dataclasses.replace(self, stages=between_shifts(self.stages, origin, restores))

    def for_centred(self, origin: Origin | None) -> "Eraser":
        """The reverse of `about`, up to a constant in the output."""
        if origin is None and not is_shifted(self):
            return self
        by = np.zeros(self.widths[-1]) if origin is None else origin
        stages = joined([Shift(tuple(by.tolist()))], self.stages)
        kept = tuple(stage for stage in stages if not isinstance(stage, Shift))
        return dataclasses.replace(self, stages=kept)

    def _inspect(self, rows: Any) -> None:
        check_edit(self.method, numpy_view(self).stages, rows)

    @property
    def matrix(self) -> Float[Array, "d e"]:
        """With `bias`, a linear eraser as `x @ matrix + bias`.

        Both are NumPy arrays of float64, so the product with NumPy's or PyTorch's rows is made in
        float64. In float32 its rounding errors would follow the concept, so for JAX's rows, call
        the eraser. Those of a stack or a traced eraser are JAX arrays.

        >>> eraser = tcr.erasers.leace(features, concept)
        >>> np.allclose(features @ eraser.matrix + eraser.bias, eraser(features), atol=1e-5)
        True
        """
        return usable_with_tensors(self._linear().matrix)

    @property
    def bias(self) -> Float[Array, "e"]:
        return usable_with_tensors(self._linear().bias)

    @precise
    def as_affine(self) -> Affine | None:
        return Chain(self.stages).as_affine()

    def _linear(self) -> Affine:
        if self.status.ndim:
            return jax.vmap(Eraser._linear)(self)
        if (affine := self.as_affine() if is_traced(self) else _in_float64(self)) is None:
            raise AttributeError(f"{self.method} is not linear, so it has no matrix. Call it.")
        return affine

    def to_torch(self) -> Any:
        """A `torch.nn.Module` with the same outputs, which needs only PyTorch to run or to load.

        After a fit on a table, it takes the numbers that `encoding` makes of one. If the
        eraser takes each row's class, so does the module, as a tensor of `class_ids`.
        """
        return to_torch(self)

    @property
    def probe_scores(self) -> Float[Array, "checks"] | None:
        """How well each probe in turn read the concept, for a method that fits a series of them."""
        first = CATALOGUE.get(self.method.split("+")[0])
        return self.history if first and first.probed else None

    @property
    def conditional(self) -> bool:
        """Whether it erases only what goes beyond a task or a given label."""
        named = (name for name, settings in self._parts() if "unconditional" not in settings)
        return any(CATALOGUE[name].conditional for name in named if name in CATALOGUE)

    @property
    def options(self) -> dict[str, dict[str, Any]]:
        """Each of its methods in turn, by its name in `CATALOGUE`, with the options of its fit.

        >>> tcr.erasers.leace(features, concept, given=task).options
        {'leace-given': {'pooled': None}}
        """
        found: dict[str, dict[str, Any]] = {}
        for name, settings in self._parts():
            if self.status.ndim:
                raise ValueError("A stack of erasers has no one set of options. Take one of them.")
            if name not in CATALOGUE or name in found or "customised" in settings:
                raise ValueError(f"No options describe {self.method}. Fit it again as you did.")
            values = {option: value.item() for option, value in settings.items()}
            found[name] = CATALOGUE[name].own_options(values | CATALOGUE[name].recorded(values))
        return found

    @property
    def refit(self) -> Callable[..., "Eraser"]:
        """Its method at its `options`, as a function with the erasers' shared signature.

        >>> first = tcr.erasers.inlp(features, concept, rounds=2, C=0.1)
        >>> bool((first.refit(features, concept).matrix == first.matrix).all())
        True
        """
        options = self.options
        plan = Plan(map(CATALOGUE.__getitem__, options))
        if len(plan) > 1 + plan[0].precedes:
            raise ValueError(f"No one method makes {self.method}. Fit its parts again as you did.")
        return plan.function({f"{m}.{k}": v for m in options for k, v in options[m].items()})

    def _parts(self) -> Iterator[tuple[str, dict[str, Array]]]:
        """Each method's name and settings, which bear that name unless it is the first."""
        for index, name in enumerate(self.method.split("+")):
            paths = {tuple(key.split(".")): value for key, value in self.settings.items()}
            own = {
                path[-1]: value
                for path, value in paths.items()
                if (path[-2].split("+")[0] == name if len(path) > 1 else not index)
            }
            yield f"{name}-given" if "given" in own else name, own

    def followed_by(self, other: "Eraser") -> "Eraser":
        """This eraser and then `other`, which was fitted on its output.

        >>> first = tcr.erasers.leace(features, concept)
        >>> first.followed_by(tcr.erasers.leace(first(features), task)).method
        'leace+leace'
        """
        ours, theirs = (own.encoding.outputs if own.encoding else [] for own in (self, other))
        places = {name: place for place, name in enumerate(ours)}
        if len(ours) == len(theirs) and any(places.get(n, i) != i for i, n in enumerate(theirs)):
            raise ValueError(
                f"The first eraser gives the columns {few(ours)}, and the second was fitted on "
                f"{few(theirs)}. Fit the second on them in the first one's order."
            )
        later = {f"{other.method}.{name}": value for name, value in other.settings.items()}
        return Eraser(
            joined(self.stages, other.stages),
            self.settings | later,
            other.history if self.history is None else self.history,
            jnp.where(self.status == 0, other.status, self.status),
            f"{self.method}+{other.method}",
            encoding=self.encoding,
            recipe=self.recipe,
            # The whole has not been judged, but a miss of either part must not be forgotten.
            judgement=next((own.judgement for own in (other, self) if own.miss), None),
        )

    def _text(self) -> list[str | Grid]:
        title = f"Eraser {self.method}, for features of width {self.widths[-1]}"
        settings = settings_text({name: f"{float(v):g}" for name, v in self.settings.items()})
        return list(filter(None, [title, settings, str(self.encoding or ""), self.miss]))


@hosted
def _in_float64(eraser: Eraser) -> Affine | None:
    if not eraser.portable:
        return None
    return Chain(jax.tree.map(lambda leaf: np.asarray(leaf, float), eraser.stages)).as_affine()


def make_eraser(
    method: str,
    stages: Sequence[Transform],
    history: Array | None = None,
    *,
    rounding_error: Any = 0.0,
    **settings: Any,
) -> Eraser:
    """An eraser whose status says whether its parameters are finite and precise."""
    values = {name: xp.asarray(value) for name, value in settings.items()}
    return Eraser(
        tuple(stages),
        values,
        history,
        status_of(stages, resolved=rounding_error <= LARGE_ROUNDING_ERROR),
        method,
    )


def concept_and_task(
    features: Any,
    concept: Any,
    task: Any,
    weights: Any,
    required_by: str | None = None,
    lazy: bool = False,
) -> tuple[Sample, Concepts | None]:
    """Check an eraser's rows. `required_by` names the method, if it cannot do without a task.

    If `lazy`, features on disk stay there, and the sample holds only their labels.
    """
    if lazy and on_disk(features) and concept is not None:
        sample = labels_only(lazy_features(features), concept, weights)
    else:
        features = as_features(features)
        sample = as_sample(features, concept, weights, "concept")
    if task is None and required_by:
        raise ValueError(f"`{required_by}` needs the task that it should keep. Pass `task=`.")
    if task is None:
        return sample, None
    rows = features.shape[:-1]
    return sample, as_concepts(task, rows, "task", sample.weights.reshape(rows) != 0)
