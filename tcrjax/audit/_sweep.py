"""Erasure counts over many changes of coordinates and many seeds, as one compiled program."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Grid,
    Sample,
    as_sample,
    as_setting,
    check_count,
    percent,
    plain,
    source_codes,
    sweep,
)
from tcrjax.frames import takes_frames

from ._adam import schedule_size
from ._float64 import in_float64
from ._maps import WORST_CONDITION, as_exact, as_maps, draw_map, shear
from ._problem import check_rows, describe_rows, sample_problem, sourced_sample
from ._procedure import Procedure, Stated, as_procedure, one_of

AXES = {"shear": "Shear", "random": "Condition number", "matrices": "Matrix"}
NUISANCE_VARIANCE = 0.5
STRONGEST_SHEAR = WORST_CONDITION**0.5  # a shear's condition number is about its square
CHUNK_BYTES, CHUNK_RUNS = 2**28, 1024
ACCELERATOR_FACTOR = 8  # an accelerator takes little longer over a larger chunk


class ShearSweep(Stated):
    """The result of `shear_sweep`. Each figure has shape (shears, keys).

    Attributes:
        counts, ranks, retained_ranks, censored, status: as for `Count`.
        r2_before: the first probe's held-out R².
        r2_after_first_edit: the second probe's.
        angle_after_first_edit: its mean angular error in degrees; NaN without `max_angle`.
        procedure: the `Procedure`.
        shears, maps: the arguments of those names. `shears` is `None` if it was matrices.

    >>> keys = jax.random.split(jax.random.key(0), 2)
    >>> tcr.audit.shear_sweep([0, 1], keys).departures[0]
    'the metric is not transported'
    """

    counts: Int[Array, "shears keys"]
    ranks: Int[Array, "shears keys"]
    retained_ranks: Int[Array, "shears keys"]
    censored: Bool[Array, "shears keys"]
    r2_before: Float[Array, "shears keys"]
    r2_after_first_edit: Float[Array, "shears keys"]
    angle_after_first_edit: Float[Array, "shears keys"]
    status: Int[Array, "shears keys"]
    shears: Float[Array, "shears"] | None
    maps: str = eqx.field(static=True)
    _unstacked: ClassVar[tuple[str, int]] = ("status", 2)

    def _summary(self) -> dict[str, Any]:
        summary = plain({name: value for name, value in vars(self).items() if name != "procedure"})
        numbered = {"maps": "matrices", "shears": list(range(len(self.counts)))}
        return summary | numbered if self.shears is None else summary

    def _text(self) -> list[str | Grid]:
        return [sweep_table(self._summary()), self.statement]


class _Plan(NamedTuple):
    """What every seed shares. Without a `sample`, each draws `rows` of the paper's."""

    shears: Float[Array, "shears ..."]
    random: bool
    procedure: Procedure
    sample: Sample | None
    sources: Int[Array | np.ndarray, "n"]
    shears_at_once: int


@takes_frames
def shear_sweep(
    shears: Any,
    keys: PRNGKeyArray,
    n: int = 4000,
    *,
    features: Any = None,
    concept: Any = None,
    procedure: Procedure | str | None = None,
    maps: str = "shear",
    groups: Any = None,
    weights: Any = None,
    chunk: int | None = None,
) -> ShearSweep:
    """Run an erasure procedure after each invertible map, once for each key.

    The maps lose no information, so any change in the counts belongs to the procedure. A key
    gives every map the same rows, split, batches and starting weights.

    Args:
        shears: strengths for `shear`, or invertible matrices of shape (shears, d, d).
        keys: a batch of random keys.
        n: without `features`, each key draws this many rows `(sin θ, cos θ, N₁, N₂)` of the
            paper's construction, whose concept is the first two columns.
        features, concept, groups, weights: your own rows, as for `erasure_count`.
        procedure: "paper" by default, or "adam-qr" on your own rows. Neither transports anything.
        maps: with "random", `shears` holds condition numbers, and each run draws a `random_map`
            when its chunk is reached.
        chunk: the most runs that a device holds at once. By default, about 256 MB of them on a
            CPU, and 2 GB on an accelerator.

    >>> keys = jax.random.split(jax.random.key(0), 2)
    >>> tcr.audit.shear_sweep([0, 1], keys).counts.shape
    (2, 2)
    """
    if features is None:
        if concept is not None or groups is not None or weights is not None:
            raise ValueError("`concept`, `groups` and `weights` describe `features`. Pass it too.")
        shape, sample = (check_count(n, "n"), 4, 2), None
        procedure = as_procedure(procedure or "paper", 4)
        if procedure.probe == "logistic" or procedure.stop == "auroc":
            raise ValueError("The paper's concept is continuous. Use a least-squares `procedure`.")
        sources = source_codes(None, (n,))
        described = f"the paper's construction, {describe_rows(n, procedure)}"
    else:
        sample, sources = sourced_sample(features, concept, weights, groups)
        shape = len(sources), sample.features.shape[1], sample.concepts.columns.shape[1]
        procedure = as_procedure(procedure or "adam-qr", shape[1])
        described = check_rows(sample, sources, procedure)

    random = one_of(maps, "maps", ("shear", "random")) == "random"
    shears, keys = _as_shears(shears, shape[1], random), _as_keys(keys)
    shears_at_once, keys_at_once = _chunk_shape(len(shears), *shape, procedure, chunk)
    plan = _Plan(shears, random, procedure, sample, sources, shears_at_once)
    runs = sweep(eqx.Partial(_run_seed, plan), keys, chunk=keys_at_once)
    strengths = jnp.asarray(shears) if shears.ndim == 1 else None
    fields = *(field.T for field in runs), strengths, maps
    return ShearSweep(procedure, described, *fields)  # type: ignore[arg-type]


def _as_shears(shears: Any, width: int, random: bool) -> Any:
    shears = as_exact(shears, "shears")
    if shears.ndim not in ((1,) if random else (1, 3)) or not shears.size:
        wanted = "condition numbers" if random else "strengths, or matrices of shape (shears, d, d)"
        raise ValueError(f"`shears` must be a list of {wanted}, but has shape {shears.shape}.")
    if shears.ndim == 3:
        return as_maps(shears, width, "shears", batch=1)
    if random:
        return as_setting(shears, "shears", 1, WORST_CONDITION)
    if width < 2:
        raise ValueError("A shear mixes columns, but `features` has only one. Pass matrices.")
    return as_setting(shears, "shears", -STRONGEST_SHEAR, STRONGEST_SHEAR)


def _as_keys(keys: Any) -> PRNGKeyArray:
    if eqx.is_array(keys) and keys.dtype == np.uint32 and keys.ndim == 2:
        keys = jax.random.wrap_key_data(keys)
    typed = eqx.is_array(keys) and jnp.issubdtype(keys.dtype, jax.dtypes.prng_key)
    if not typed or keys.ndim != 1 or not len(keys):
        raise ValueError(
            "`keys` must be a batch of random keys. Pass `jax.random.split(jax.random.key(0), 20)`."
        )
    return keys


def _chunk_shape(
    shears: int, rows: int, width: int, outputs: int, procedure: Procedure, chunk: int | None
) -> tuple[int, int]:
    """How many shears and keys to run at once, from a rough count of the bytes that each holds."""
    edits_rows = procedure.probe == "logistic" or procedure.metric == "ledoit-wolf"
    per_run = 8 * (16 * width**2 + rows * (outputs + 3 * width * edits_rows))
    per_key = 32 * rows * (width + outputs)
    if procedure.probe == "adam":
        per_key += 8 * schedule_size(rows, width, outputs, procedure)
    factor = 1 if jax.default_backend() == "cpu" else ACCELERATOR_FACTOR
    room, most = factor * CHUNK_BYTES, factor * CHUNK_RUNS
    runs = min(room // per_run, most) if chunk is None else check_count(chunk, "chunk")
    together = max(min(shears, runs), 1)
    keys = runs // together
    if chunk is None:
        keys = min(keys, room // (per_key + together * per_run))
    return together, max(keys, 1)


def _paper_rows(count: int, key: PRNGKeyArray) -> Sample:
    angle_key, noise_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, (count,), minval=-jnp.pi, maxval=jnp.pi)
    signal = jnp.column_stack([jnp.sin(angle), jnp.cos(angle)])
    nuisance = NUISANCE_VARIANCE**0.5 * jax.random.normal(noise_key, (count, 2))
    return as_sample(jnp.hstack([signal, nuisance]), signal)


@in_float64
def _run_seed(plan: _Plan, key: PRNGKeyArray) -> tuple[Array, ...]:
    rows_key, map_key = jax.random.split(jax.random.fold_in(key, 0))
    rows = plan.sample or _paper_rows(len(plan.sources), rows_key)
    procedure, width = plan.procedure, rows.features.shape[1]
    problem = sample_problem(rows, jnp.asarray(plan.sources), procedure, key)

    def run(given: Array) -> tuple[Array, ...]:
        if given.ndim:
            mapping = given
        else:
            mapping = draw_map(width, given, map_key) if plan.random else shear(given, width)
        done = problem.run(procedure, mapping)
        scores = *done.r2[:2], done.angle_error[1]
        return done.count, done.rank, done.retained_rank, done.censored, *scores, done.status

    return jax.lax.map(run, plan.shears, batch_size=plan.shears_at_once)


def sweep_table(summary: dict[str, Any]) -> Grid:
    def cells(index: int, shear: float) -> list[str]:
        counts, ranks, censored, r2 = (
            np.array(summary[name][index], float)
            for name in ("counts", "ranks", "censored", "r2_after_first_edit")
        )
        return [
            f"{shear:g}",
            f"{counts.mean():.2f}",
            f"{counts.min():.0f} to {counts.max():.0f}",
            percent(censored.mean()),
            f"{ranks.mean():.2f}",
            f"{r2.mean():.3f}",
        ]

    header = [AXES[summary["maps"]], "Mean count", "Range", "Censored", "Mean rank", "R² after one"]
    return Grid(header, [cells(*item) for item in enumerate(summary["shears"])])
