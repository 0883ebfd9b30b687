"""ALIGN: move each class by offsets that vary from cluster to cluster.

The offsets follow the idea of Harmony (Korsunsky et al., 2019). Unlike there, the clusters are kept
for new rows, and no penalty draws a class into a cluster that it lacks.
"""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    Concepts,
    Sample,
    as_sample,
    as_scalar,
    centre,
    check_count,
    check_weights_count,
    closed_form,
    in_turn,
    is_traced,
    iterate,
    require_key,
    safe_divide,
    safe_sqrt,
    shares,
    xp,
)
from tcrjax.numerics import squared_distances

from ._catalogue import catalogued
from ._eraser import Eraser, make_eraser
from ._labelled import MOST_ENTRIES, LabelledStage, Members, class_sums, times_own_matrix
from ._rows import require_classes, require_one_label

MOST_CLUSTERS, ROWS_PER_CLUSTER = 40, 25
FEWEST_ROWS, CLOSED = 5, -1e4  # a smaller cluster's centre would give a row away; its log size
LLOYD_STEPS = 3
SAMPLED = 384  # rows that decide where the classes start
STEEPNESS = 4  # a cluster's own offsets count by this power of the evenness of its classes
PRIOR_ROWS, PRIOR_SHARE = 1.0, 0.2  # at offset 0: rows, and a share of a class's expected rows
GLOBAL_RIDGE = 0.01
LEAST_LOGIT = -30.0  # lower ones would give subnormal numbers, which are slow

Rows = Float[Array, "n d"]
Clusters = tuple[Float[Array, "clusters d"], Float[Array, "clusters"]]  # centres and log sizes


class Offsets(LabelledStage):
    """Takes off the `shifts` of a row's class, and then in each round a blend of its `offsets`.

    The blend is the row's posterior in a mixture of equally wide Gaussians, with these `centres`
    and `log_sizes`. Offsets and centres are in units of `scale`, about `mean`.
    """

    mean: Float[Array, "d"]
    shifts: Float[Array, "classes d"]
    scale: Float[Array, ""]
    centres: Float[Array, "rounds clusters d"]
    log_sizes: Float[Array, "rounds clusters"]
    offsets: Float[Array, "rounds classes clusters d"]
    concepts: tuple[tuple[Any, ...], ...] = eqx.field(static=True)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.mean.shape

    def apply_labelled(self, rows: Rows, concepts: Concepts) -> Rows:
        members = concepts.one_hot()
        rows = (rows - self.mean[None] - members @ self.shifts) / self.scale
        for *clusters, offsets in zip(self.centres, self.log_sizes, self.offsets, strict=True):
            rows = rows - times_own_matrix(_memberships(rows, *clusters), members, offsets)
        return rows * self.scale + self.mean[None]


@catalogued(
    "align",
    guarantee="Nothing about attackers. It moves the classes together in the clusters that they "
    "share, so that a row's neighbours come from all of them.",
    needs_key=True,
    needs_classes=True,
    needs_label=True,
)
def align(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    clusters: int | None = None,
    rounds: int = 10,
    softness: Any = 0.11,
) -> Eraser:
    """Make languages, sites or donors comparable by local offsets. Call it with each row's class.

    Each round assigns the rows softly to clusters, and moves each class toward the others in
    the clusters that they share. A cluster that one class alone has moves only as that whole class
    does. The concept is not hidden. `tcr.fit("align")` also tries other edits, and judges the best.

    Args:
        features, weights: as for `leace`.
        concept: one label with classes.
        key: decides the first clusters.
        task, validation: not used.
        clusters: their number. By default there is one for every 25 rows, and at most 40.
        rounds: more rounds mix the classes further, and keep fewer neighbours.
        softness: the squared distance over which a cluster's pull falls by a factor of e, as a
            share of the rows' total variance. Less gives offsets that are more local.

    >>> eraser = tcr.erasers.align(features, concept, key=jax.random.key(0))
    >>> float(tcr.describe(eraser(features, concept), concept).scores[0]) < 0.05
    True
    """
    sample = as_sample(features, concept, weights, "concept")
    require_classes(sample.layout, "align")
    require_one_label(sample.concepts, "concept", "align")
    check_weights_count(sample.weights, "`align`")
    _check_classes(sample)
    count, width = sample.features.shape
    if clusters is None:
        clusters = min(max(count // ROWS_PER_CLUSTER, 2), MOST_CLUSTERS)
    clusters, rounds = check_count(clusters, "clusters"), check_count(rounds, "rounds")
    if rounds * len(sample.layout[0].classes or ()) * clusters * width > MOST_ENTRIES:
        raise ValueError(
            "`align` would keep over 1 GiB of offsets. Narrow the features by PCA, merge classes, "
            "or ask for fewer `clusters`."
        )
    softness = as_scalar(softness, "softness", 0, strict=True)
    draws = jax.random.uniform(require_key(key, "align"), (SAMPLED + clusters,))
    return _fit(sample, draws, rounds, softness)


def _check_classes(sample: Sample) -> None:
    classes, known = sample.layout[0].classes or (), sample.concepts.known
    if len(classes) < 2:
        raise ValueError("`concept` has only one class, so there is nothing to align it with.")
    if is_traced(sample.concepts, sample.weights):
        return
    used = (sample.weights != 0) & (True if known is None else known[:, 0])
    columns = sample.concepts.columns[used]
    present = columns.any(axis=0) if len(classes) > 2 else [not columns.all(), columns.any()]
    for name in (name for name, own in zip(classes, present, strict=True) if not own):
        raise ValueError(f"`concept` has no row of class {name!r}. Add some, or drop the class.")


@closed_form
def _fit(sample: Sample, draws: Float[Array, "draws"], rounds: int, softness: Any) -> Eraser:
    sample = sample.clean().pooled()
    weights = sample.weights
    members = sample.concepts.one_hot() * (weights[:, None] != 0)
    sizes = (weights[:, None] * members).sum(axis=0)
    rows, mean = centre(sample.features, weights)
    shifts = _first_shifts(rows, members, weights, sizes, draws[:SAMPLED])
    rows = rows - members @ shifts
    scale = safe_sqrt(softness.astype(rows.dtype) * (shares(weights) @ xp.vecdot(rows, rows)))
    scale = xp.where(scale == 0, 1, scale)
    rows = rows / scale

    def one_round(state: tuple[Rows, Clusters], local: Array) -> Any:
        rows, clusters = state
        blend = _memberships(rows, *clusters)
        weighted = blend * weights[:, None]
        counts, sums = members.T @ weighted, class_sums(weighted, members, rows)
        evenness = _evenness(counts, sizes)
        # A cluster at the edge of a private one is lopsided, which would pass for an offset.
        around = safe_divide((blend @ evenness) @ weighted, counts.sum(axis=0))
        offsets = _offsets(counts, sums, sizes, local * xp.minimum(evenness, around) ** STEEPNESS)
        rows = rows - times_own_matrix(blend, members, offsets)
        return (rows, _clusters(rows, weighted)), (*clusters, offsets)

    # In a first round all clusters have the same offsets, which therefore join the shifts.
    local = (xp.arange(1 + rounds) > 0).astype(rows.dtype)
    start = rows, _k_means(rows, weights, draws[SAMPLED:])
    _, (centres, log_sizes, offsets) = iterate(
        lambda own, index: one_round(own, local[index]), start, len(local)
    )
    shifts = shifts + scale * offsets[0, :, 0]
    stage = Offsets(
        mean=mean,
        shifts=shifts,
        scale=scale,
        centres=centres[1:],
        log_sizes=log_sizes[1:],
        offsets=offsets[1:],
        concepts=tuple(map(tuple, sample.layout)),
    )
    settings = {"clusters": len(draws) - SAMPLED, "rounds": rounds, "softness": softness}
    return make_eraser("align", [stage], **settings)


def _offsets(
    counts: Float[Array, "classes clusters"],
    sums: Float[Array, "classes clusters d"],
    sizes: Float[Array, "classes"],
    trust: Float[Array, "clusters"],
) -> Float[Array, "classes clusters d"]:
    """Each class's offset in each cluster: one for the whole class, and a departure from it."""
    parts = safe_divide(counts, counts.sum(axis=0, keepdims=True))

    def beyond_cluster(sums: Array) -> Array:
        return sums - parts[:, :, None] * sums.sum(axis=0, keepdims=True)

    # Least squares with a mean for each cluster, to which a cluster of one class adds nothing.
    normal = xp.diag((1 + GLOBAL_RIDGE) * sizes + (sizes == 0)) - parts @ counts.T
    whole = in_turn(xp.linalg.solve)(normal, beyond_cluster(sums).sum(axis=1))[:, None]
    left = beyond_cluster(sums - counts[:, :, None] * whole)
    prior = PRIOR_ROWS + PRIOR_SHARE * xp.outer(shares(sizes), counts.sum(axis=0))
    return whole + left * (trust[None] / (counts + prior))[:, :, None]


def _evenness(
    counts: Float[Array, "classes clusters"], sizes: Float[Array, "classes"]
) -> Float[Array, "clusters"]:
    """0 for a cluster of one class, and 1 for one that holds the same share of each."""
    presence = safe_divide(counts, sizes[:, None])
    presence = safe_divide(presence, presence.sum(axis=0, keepdims=True))
    return (1 - (presence**2).sum(axis=0)) / (1 - 1 / len(sizes))


def _first_shifts(
    rows: Rows, members: Members, weights: Array, sizes: Array, draws: Array
) -> Float[Array, "classes d"]:
    """The class means, unless the classes lie nearer to each other as they are.

    They may, if a large cluster that one class alone has draws its mean away.
    """
    means = safe_divide((members * weights[:, None]).T @ rows, sizes[:, None])
    some = _drawn(weights * (members @ safe_divide(1, sizes)), draws)
    rows, members = rows[some], members[some]

    def gap(rows: Rows) -> Array:
        distances = xp.where(members @ members.T > 0, xp.inf, squared_distances(rows))
        return xp.sort(distances.min(axis=1))[len(rows) // 4]

    return xp.where(gap(rows) < gap(rows - members @ means), 0, means)


def _k_means(rows: Rows, weights: Array, draws: Array) -> Clusters:
    """k-means++, which gives a small and distant cluster a centre, and a few of Lloyd's steps."""
    squares = xp.vecdot(rows, rows)

    def seed(nearest: Array, index: Any) -> tuple[Array, Array]:
        own = rows[_drawn(weights * nearest, draws[index])]
        return xp.clip(squares - 2 * (rows @ own) + own @ own, 0, nearest), own

    def improve(clusters: Clusters, _: Array) -> tuple[Clusters, tuple[()]]:
        nearest = _nearness(rows, clusters[0], 0).argmax(axis=1)[:, None]
        return _clusters(rows, (nearest == xp.arange(len(draws))[None]) * weights[:, None]), ()

    _, centres = iterate(seed, squares + squares.max(), len(draws))
    return iterate(improve, (centres, centres[:, 0]), LLOYD_STEPS)[0]


def _drawn(weights: Float[Array, "n"], draws: Array) -> Array:
    """A row for each uniform draw, with chances in proportion to the weights."""
    ends = xp.cumsum(weights)
    return xp.minimum(xp.searchsorted(ends, draws * ends[-1], side="right"), len(ends) - 1)


def _clusters(rows: Rows, weighted: Float[Array, "n clusters"]) -> Clusters:
    """Without the sizes, a thin cluster between two others would grow, and draw them together."""
    counts = weighted.sum(axis=0)
    few, counts = counts < FEWEST_ROWS, xp.maximum(counts, FEWEST_ROWS)
    centres = xp.where(few[:, None], 0, weighted.T @ rows / counts[:, None])
    return centres, xp.where(few, CLOSED, xp.log(counts))


def _nearness(rows: Rows, centres: Array, bonus: Any) -> Float[Array, "n clusters"]:
    return rows @ (2 * centres.T) + (bonus - (centres**2).sum(axis=1))[None]


def _memberships(rows: Rows, centres: Array, log_sizes: Array) -> Float[Array, "n clusters"]:
    logits = _nearness(rows, centres, log_sizes)
    odds = xp.exp(xp.maximum(logits - logits.max(axis=1, keepdims=True), LEAST_LOGIT))
    return odds / odds.sum(axis=1, keepdims=True)
