"""Does an eraser make the same edit when the features are written in other coordinates?"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tcrjax.concepts import describe
from tcrjax.core import (
    Grid,
    Shown,
    as_setting,
    check_count,
    fields,
    require_key,
    seed_of,
    warn,
    worst,
)
from tcrjax.erasers import Eraser, first_rounds
from tcrjax.frames import takes_frames

from ._attacker import PAPER_C, Audit, interval
from ._float64 import NEGLIGIBLE
from ._fresh_attacker import apply, fit, is_method
from ._maps import WORST_CONDITION, random_map

WIDEST_UNITS = 1e3  # mixing columns whose spreads differ by more would drown the small ones
ROUNDING = 1e-5  # of a column's spread, below which an edit has left nothing of it
MEASURED_ROUNDS = (1, 2, 5, 10, 20)

Table = Float[np.ndarray, "n d"]
# Each number of rounds, or `None` for an eraser that has none, with the output after them.
Outputs = list[tuple[int | None, Float[np.ndarray, "n e"]]]


class Equivariance(Shown):
    """The result of `equivariance`. The first condition number is 1, the orthogonal control.

    Attributes:
        discrepancies: how far each map's edit is from the original one, as a share of the larger
            edit, at the worst depth. 0 is the same edit, and about 1 is an unrelated one.
        depths: the rounds run or directions removed, from 0. It is -1 for an eraser whose output
            is in new coordinates.
        baseline_auroc: of a fresh attacker at each depth, in the original coordinates.
        auroc: the same after the maps of each condition number, averaged over them.
        auroc_interval: the paired 95% interval of `auroc_change`, which resamples whole sources.
        score_change: the most that any map moved an MSE score of `describe`. It should be 0.
        standardized: whether the columns' units were so unequal that they were removed first.
        warnings: what makes the figures unreliable. They were also issued as warnings.
        status: a `Status` code, over every eraser, attacker and score that was fitted.

    >>> key = jax.random.key(0)
    >>> result = tcr.audit.equivariance(tcr.erasers.leace, features, concept, key=key)
    >>> result.depths.tolist(), result.auroc.shape
    ([0, 1], (4, 2))
    """

    conditions: Float[Array, "conditions"]
    discrepancies: Float[Array, "conditions maps"]
    tolerance: Float[Array, ""]
    depths: Int[Array, "depths"]
    baseline_auroc: Float[Array, "depths"]
    auroc: Float[Array, "conditions depths"]
    auroc_interval: Float[Array, "conditions depths 2"]
    score_change: Float[Array, ""]
    standardized: bool = eqx.field(static=True)
    warnings: tuple[str, ...] = eqx.field(static=True)
    status: Any = 0

    @property
    def discrepancy(self) -> Float[Array, ""]:
        return self.discrepancies.max()

    @property
    def equivariant(self) -> Bool[Array, ""]:
        """Whether every map gave the same edit. If not, the eraser depends on the coordinates."""
        return self.discrepancy <= self.tolerance

    @property
    def control_passes(self) -> Bool[Array, ""]:
        """Whether rotations did. If not, the eraser is random or depends on the axes themselves."""
        return self.discrepancies[0].max() <= self.tolerance

    @property
    def auroc_change(self) -> Float[Array, "conditions depths"]:
        return self.auroc - self.baseline_auroc[None]

    def _text(self) -> list[str | Grid]:
        summary = equivariance_summary(self)
        return [coordinates_verdict(summary, "the eraser"), changes_table(summary)]


@takes_frames
def equivariance(
    eraser: Callable[..., Any],
    features: Any,
    concept: Any,
    *,
    key: PRNGKeyArray | None = None,
    conditions: Sequence[float] = (10, 100, 1000),
    maps: int = 3,
    tolerance: float = 1e-3,
    groups: Any = None,
    roles: Any = None,
    task: Any = None,
    weights: Any = None,
    C: Any = PAPER_C,
    resamples: int = 500,
) -> Equivariance:
    """Refit an eraser after random invertible maps, map its edits back, and compare them.

    The eraser is given float64 features with x64 on, so that rounding is not taken for dependence.
    Maps are made one at a time.

    Args:
        eraser: a method as for `fresh_attacker`. One that runs in rounds, such as `inlp`, is also
            measured after 1, 2, 5, 10 and 20 of them.
        conditions: the maps' condition numbers. The orthogonal control is always added.
        maps: how many maps to draw for each.
        tolerance: the largest discrepancy that counts as none.
        key, groups, roles, task, weights, C, resamples: as for `fresh_attacker`.

    >>> key = jax.random.key(0)
    >>> bool(tcr.audit.equivariance(tcr.erasers.leace, features, concept, key=key).equivariant)
    True
    """
    role_key, fit_key, resample_key, map_key = jax.random.split(require_key(key, "equivariance"), 4)
    keys = jax.random.split(resample_key, check_count(resamples, "resamples"))
    map_keys = jax.random.split(map_key, check_count(maps, "maps"))
    numbers = np.union1d(1, as_setting(conditions, "conditions", 1, WORST_CONDITION))
    if len(numbers) < 2:
        raise ValueError("`conditions` needs a number above 1: rotations alone are the control.")
    tolerance = as_setting(tolerance, "tolerance")
    if not is_method(eraser):
        raise ValueError(
            "`eraser` is already fitted, but this audit refits it in new coordinates. Pass the "
            "method, such as `tcr.erasers.leace`, or a function of `(features, concept)`."
        )
    audit = Audit(features, concept, task, groups, weights, C)
    audit.assign(roles, seed_of(role_key, "equivariance"))
    *_, cautions = audit.overlap(audit.data.features[:0])
    for caution in cautions:
        warn(caution)

    intact, standardized = _well_scaled(audit.data.features.astype(np.float64))
    refit = functools.partial(_refitted, eraser, audit, fit_key, isinstance(features, jax.Array))

    def attacked(versions: list[Table]) -> Float[np.ndarray, "depths 1+resamples"]:
        return np.stack([audit.attack(version, keys) for version in versions])

    comparison = _Comparison(refit, intact, audit.roles[0])
    untouched, scores = attacked([intact]), _scores(intact, audit)
    baseline = np.vstack([untouched, attacked(comparison.originals)])
    discrepancies, aurocs, score_change = np.zeros((len(numbers), maps)), [], 0.0
    for row, condition in enumerate(numbers):
        total = np.zeros_like(baseline)
        for index, own_key in enumerate(map_keys):
            with jax.enable_x64(True):
                mapping = np.asarray(random_map(intact.shape[1], condition, key=own_key))
            versions = comparison.after(mapping)
            discrepancies[row, index] = comparison.discrepancy(versions)
            total += np.vstack([untouched, attacked(versions)])
            moved = np.abs(_scores(intact @ mapping, audit) - scores).max()
            score_change = max(score_change, moved)
        aurocs.append(total / maps)
    auroc = np.stack(aurocs)
    return Equivariance(
        conditions=jnp.asarray(numbers),
        discrepancies=jnp.asarray(discrepancies),
        tolerance=jnp.asarray(tolerance),
        depths=jnp.array([0, *comparison.depths]),
        baseline_auroc=jnp.asarray(baseline[:, 0]),
        auroc=jnp.asarray(auroc[..., 0]),
        auroc_interval=jnp.asarray(interval((auroc - baseline)[..., 1:])),
        score_change=jnp.asarray(score_change),
        standardized=standardized,
        warnings=cautions,
        status=worst(audit.statuses),
    )


def _refitted(
    method: Any, audit: Audit, key: PRNGKeyArray, on_device: bool, rows: Table
) -> Outputs:
    """Fit the method on the eraser's share of these rows, and edit them all."""
    with jax.enable_x64(True):
        features = jnp.asarray(rows) if on_device else rows
        edit = fit(method, features[audit.roles[0]], key=key, **audit.eraser_labels())
        audit.record_status(edit)
        if isinstance(edit, Eraser) and edit.probe_scores is not None and "rounds" in edit.settings:
            last = int(edit.settings["rounds"])
            depths = [*(rounds for rounds in MEASURED_ROUNDS if rounds < last), last]
            return [(rounds, apply(first_rounds(edit, rounds), features)) for rounds in depths]
        return [(None, apply(edit, features))]


class _Comparison:
    """An eraser's outputs in the original coordinates, and after a map."""

    def __init__(
        self, refit: Callable[[Table], Outputs], intact: Table, fitting: Int[np.ndarray, "..."]
    ) -> None:
        self.refit, self.intact, self.fitting = refit, intact, fitting
        fitted = refit(intact)
        self.originals = [output for _, output in fitted]
        self.in_place = self._keeps_coordinates(self.originals[0])
        self.depths = [
            depth or (self._rank(output - intact) if self.in_place else -1)
            for depth, output in fitted
        ]
        self.originals = [self._without_rounding(output) for output in self.originals]

    def after(self, mapping: Float[np.ndarray, "d d"]) -> list[Table]:
        outputs = [output for _, output in self.refit(self.intact @ mapping)]
        if not self.in_place:
            return outputs
        inverse = np.linalg.inv(mapping)
        return [self._without_rounding(output @ inverse) for output in outputs]

    def discrepancy(self, versions: list[Table]) -> float:
        def between(first: Table, second: Table) -> float:
            if first.shape != second.shape:
                return np.inf
            origin = self.intact if self.in_place else 0
            # The floor keeps two edits that do nothing from differing by all of their rounding.
            floor = 1e-3 * self._size(self.intact) * self.in_place + np.finfo(float).tiny
            edit = max(self._size(first - origin), self._size(second - origin), floor)
            return self._size(first - second) / edit

        return max(between(*pair) for pair in zip(self.originals, versions, strict=True))

    def _centred(self, table: Table) -> Table:
        # Only the fitting rows are compared: off their span, no eraser is determined.
        return table[self.fitting] - table[self.fitting].mean(axis=0)

    def _size(self, table: Table) -> float:
        return float(np.linalg.norm(self._centred(table)))

    def _rank(self, table: Table) -> int:
        return int(np.linalg.matrix_rank(self._centred(table), ROUNDING * self._size(self.intact)))

    def _keeps_coordinates(self, output: Table) -> bool:
        """Whether the edit spares some direction, moves the rows little, or leaves nothing.

        Otherwise mapping it back would mean nothing, and outputs are compared as they are.
        """
        return output.shape == self.intact.shape and (
            self._rank(output - self.intact) < self._rank(self.intact)
            or self._size(output - self.intact) < self._size(self.intact) / 2
            or self._rank(output) == 0
        )

    def _without_rounding(self, output: Table) -> Table:
        """A standardising attacker would read the concept from the rounding in an erased column."""
        if not self.in_place:
            return output
        spread = self._centred(self.intact).std(axis=0)
        erased = (self._centred(output).std(axis=0) <= ROUNDING * spread) | (spread == 0)
        return np.where(erased, 0, output)


def _well_scaled(features: Table) -> tuple[Table, bool]:
    """Features whose columns a map can mix without losing any, and if they were standardised."""
    mean, spread, live = features.mean(axis=0), features.std(axis=0), np.ptp(features, axis=0) > 0
    if not live.any():
        raise ValueError("`features` is constant, so there is no edit to compare. Check the rows.")
    unit = np.where(live, spread, 1)
    standard = (features - mean) / unit * live
    # Columns that depend on others do so only to float32 rounding, which float64 would resolve.
    values, vectors = np.linalg.eigh(standard.T @ standard / len(standard))
    null = vectors[:, values < NEGLIGIBLE]
    if len(null) < len(standard):
        standard = (standard - standard @ null @ null.T) * live
    if spread[live].max() > WIDEST_UNITS * spread[live].min():
        return standard, True
    return standard * unit + mean, False


def _scores(features: Table, audit: Audit) -> Float[np.ndarray, "k"]:
    # A warning about few rows concerns the scores' size, and only their change is used.
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore", category=UserWarning):
        described = describe(features, audit.data.concepts, weights=audit.data.weights)
        return np.asarray(audit.record_status(described).scores)


def equivariance_summary(result: Equivariance) -> dict[str, Any]:
    verdicts = fields(result, "equivariant", "discrepancy", "control_passes", "auroc_change")
    edits = fields(result, "conditions", "discrepancies", "tolerance", "depths")
    attacks = fields(result, "baseline_auroc", "auroc", "auroc_interval")
    return verdicts | edits | attacks | fields(result, "score_change", "standardized")


def changes_table(result: dict[str, Any]) -> Grid:
    def cells(index: int, condition: float) -> list[str]:
        worst = np.max(np.array(result["discrepancies"][index], float))
        changes = zip(result["auroc_change"][index], result["auroc_interval"][index], strict=True)
        shown = [
            "{:+.3f} ({:+.3f} to {:+.3f})".format(*np.round([change, *ends], 3) + 0.0)
            for change, ends in changes
        ]
        return [f"{condition:g}", f"{worst:.1e}", *shown[1:]]

    titles = [f"AUROC change, rank {n}" if n >= 0 else "AUROC change" for n in result["depths"][1:]]
    rows = [cells(*item) for item in enumerate(result["conditions"])]
    return Grid(["Condition number", "Discrepancy", *titles], rows)


def coordinates_verdict(result: dict[str, Any], eraser: str) -> str:
    if result["equivariant"]:
        return (
            f"Independent of coordinates: {eraser} made the same edit after every invertible map "
            "of the features that was tried, so it is equivariant."
        )
    size = "" if result["discrepancy"] is None else f" by up to {result['discrepancy']:.0%}"
    rotations = "Rotations did not change it"
    if not result["control_passes"]:
        rotations = "Even rotations changed it"
    return (
        f"Depends on coordinates: an invertible map of the features changed the edit of "
        f"{eraser}{size}, so it is not equivariant. {rotations}. What it removes depends in part "
        "on the basis in which the features are given."
    )
