"""How much two concepts share, from 0 to 1."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import Concepts, Layout, Sample, gram_rows, map_rows, safe_divide, xp
from tcrjax.numerics import explained_covariance, leace_removal, least_squares, regress, solve_psd

from ._score import JointScore, Measurement


class Interaction(eqx.Module):
    """The base of pairwise interactions.

    >>> isinstance(tcr.Overlap(), tcr.Interaction)
    True
    """

    @abc.abstractmethod
    def measure(
        self, sample: Sample, score: JointScore, scores: Measurement, state: Any
    ) -> Measurement:
        """A (k, k) matrix in `.scores`: the share of concept j that goes with concept i.

        `describe` clips it to [0, 1] and averages the two directions.
        """


class Overlap(Interaction):
    """The squared correlation of two concepts' least-squares predictions.

    One decomposition serves all pairs. For concepts of several columns it is what `Interference`
    gives with `MSE`.

    >>> both = tcr.describe(features, {"a": concept, "b": concept}, interaction=tcr.Overlap())
    >>> round(float(both.interactions[0, 1]), 4)
    1.0
    """

    def measure(
        self, sample: Sample, score: JointScore, scores: Measurement, state: Any
    ) -> Measurement:
        explained = _explained(sample) if scores.explained is None else scores.explained
        return Measurement(overlap(explained, sample.layout))


def _explained(sample: Sample) -> Float[Array, "m m"]:
    if sample.concepts.known is None:
        return explained_covariance(*sample.gram_pair())[0]
    # Each probe is fitted on its own labelled rows; their predictions are compared on all rows.
    groups = sample.map_concepts(lambda one, _: least_squares(*one.gram_pair()).T)
    stacked = jnp.concatenate([group.reshape(-1, group.shape[-1]) for group in groups])
    order = np.argsort(sample.layout.columns_of(np.concatenate(sample.layout.groups())))
    fitted = sample.gram_pair()[0] @ stacked[order].T
    return fitted.T @ fitted


def overlap(explained: Float[Array, "m m"], layout: Layout) -> Float[Array, "k k"]:
    """The share of each concept's explained variance that lies in each other's predictions."""

    def taken_by(columns: Array) -> Float[Array, "m"]:
        shared = explained[columns]
        if len(columns) == 1:
            return shared[0] * safe_divide(shared[0], shared[0, columns[0]])
        return (shared * solve_psd(shared[:, columns], shared)).sum(axis=0)

    taken = layout.ungroup([map_rows(taken_by, table) for table in layout.group_columns()])
    return safe_divide(layout.total(taken.T), layout.total(xp.diag(explained))[:, None]).T


class Interference(Interaction):
    """The share of one concept's score that is lost when LEACE erases the other.

    The probe is refitted on the erased, centred features, so k concepts cost k(k - 1) more fits.

    >>> pair = {"concept": concept, "task": task}
    >>> result = tcr.describe(features, pair, interaction=tcr.Interference())
    >>> bool(jnp.allclose(result.saddles, tcr.describe(features, pair).saddles, atol=1e-4))
    True
    """

    def measure(
        self, sample: Sample, score: JointScore, scores: Measurement, state: Any
    ) -> Measurement:
        layout, columns, known = sample.layout, sample.concepts.columns, sample.concepts.known
        centred = sample.centred_features()
        shared = regress(*sample.gram_pair()) if known is None else None

        def erase_group(group: np.ndarray, group_state: Any) -> Measurement:
            # Swapping each member with the group's first leaves the others one static layout.
            rest = [j for j in range(len(layout)) if j != group[0]]
            others = np.array([[group[0] if j == i else j for j in rest] for i in group])

            def erase(member: tuple[Any, ...]) -> Measurement:
                own, own_columns, other, other_columns, start = member
                if shared is not None:
                    fit = shared.select(own_columns)
                else:
                    assert known is not None
                    weights = jnp.where(known[:, own], sample.weights, 0)
                    fit = regress(
                        *(gram_rows(x, weights) for x in (centred, columns[:, own_columns]))
                    )
                remaining = Concepts(
                    columns[:, other_columns],
                    None if known is None else known[:, other],
                    Layout(layout[j] for j in rest),
                )
                unerased = Sample(sample.features, remaining, sample.weights, centred)
                left = score.measure_after(leace_removal(fit), unerased, start)
                row = jnp.zeros_like(scores.scores).at[other].set(left.scores)
                return Measurement(row, converged=left.converged, state=left.state)

            own_columns = layout.columns_of(group).reshape(len(group), -1)
            other_columns = np.array([layout.columns_of(row) for row in others])
            return jax.lax.map(erase, (group, own_columns, others, other_columns, group_state))

        groups = layout.groups()
        results = list(map(erase_group, groups, state or [None] * len(groups)))
        left = layout.ungroup([result.scores for result in results])
        return Measurement(
            1 - safe_divide(left, scores.scores[None]),
            converged=jnp.hstack([result.converged for result in results]).all(),
            state=[result.state for result in results],
        )
