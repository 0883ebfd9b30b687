"""An eraser's output at each rank, in any coordinates."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.erasers import Eraser, first_rounds
from tcrjax.numerics import Sample, as_sample, check_count

from ._float64 import in_float64
from ._method import Edit, apply, fit, is_method, parameters
from ._problem import as_part, check_rows, sample_problem
from ._procedure import Procedure, for_steps
from ._recurrence import Trajectory
from ._roles import Indices, Rows

USUAL_RANKS = (1, 2, 5, 10, 20)

# From the features and a map, to each rank (`None` if the eraser has none to set) and the output.
Stages = Callable[[np.ndarray, np.ndarray], list[tuple[int | None, Float[np.ndarray, "n e"]]]]


def _as_ranks(ranks: Sequence[int]) -> list[int]:
    wanted = sorted({check_count(rank, "ranks", 0) for rank in np.ravel(ranks)} - {0})
    if not wanted:
        raise ValueError("`ranks` must hold a rank above 0. Pass, say, `ranks=(1, 2, 5)`.")
    return wanted


def method_stages(
    method: Callable[..., Edit],
    rows: Rows,
    fitting: Indices,
    ranks: Sequence[int] | None,
    key: PRNGKeyArray,
    on_device: bool,
) -> Stages:
    if not is_method(method):
        raise ValueError(
            "`eraser` is already fitted, but this audit refits it in new coordinates. Pass the "
            "method, such as `tcr.erasers.leace`, or a function of `(features, concept)`."
        )
    option = next((name for name in ("rounds", "rank") if name in parameters(method)), None)
    if ranks is not None and option is None:
        raise ValueError("`ranks` needs an `eraser` that takes `rounds` or `rank`. Leave it out.")
    wanted = None if ranks is None else _as_ranks(ranks)
    labels = rows.labels_of(fitting)

    def edits(features: Any) -> list[tuple[int | None, Edit]]:
        def fitted(**setting: int) -> Edit:
            return fit(method, features[fitting], key=key, **labels, **setting)

        whole = fitted() if wanted is None else fitted(**{str(option): wanted[-1]})
        if isinstance(whole, Eraser) and whole.method == "inlp":
            last = int(whole.settings["rounds"])
            series = wanted or [*(rank for rank in USUAL_RANKS if rank < last), last]
            return [(rank, first_rounds(whole, rank)) for rank in series]
        if wanted is None:
            return [(None, whole)]
        return [
            *((rank, fitted(**{str(option): rank})) for rank in wanted[:-1]),
            (wanted[-1], whole),
        ]

    def stages(intact: np.ndarray, mapping: np.ndarray) -> list[tuple[int | None, np.ndarray]]:
        with jax.enable_x64(True):
            features = jnp.asarray(intact @ mapping) if on_device else intact @ mapping
            return [(rank, apply(edit, features)) for rank, edit in edits(features)]

    return stages


def procedure_stages(
    procedure: Procedure,
    rows: Rows,
    fitting: Indices,
    ranks: Sequence[int] | None,
    key: PRNGKeyArray,
) -> Stages:
    """Each rank is that many steps, whatever the stopping rule would say."""
    usual = [rank for rank in USUAL_RANKS[:-1] if rank < rows.features.shape[1]] or [1]
    wanted = _as_ranks(usual if ranks is None else ranks)
    fixed = for_steps(procedure, wanted[-1])
    labels, sources = rows.labels_of(fitting), np.arange(len(fitting))

    def stages(intact: np.ndarray, mapping: np.ndarray) -> list[tuple[int | None, np.ndarray]]:
        with jax.enable_x64(True):
            sample = as_sample(intact[fitting], labels["concept"], labels.get("weights"), "concept")
            check_rows(sample, sources, fixed)
            run = jax.tree.map(np.asarray, _run(sample, sources, fixed, mapping, key))
        outputs = [(intact - intact[fitting].mean(axis=0)) @ mapping]
        edit = np.eye(len(mapping))
        for step, (read, write) in enumerate(zip(run.reads, run.writes, strict=True), 1):
            edit = edit - edit @ read @ write
            if step in wanted:
                outputs.append(outputs[0] @ edit)
        return list(zip(wanted, outputs[1:], strict=True))

    return stages


@in_float64
def _run(
    sample: Sample, sources: Array, procedure: Procedure, mapping: Array, key: PRNGKeyArray
) -> Trajectory:
    problem = sample_problem(as_part(sample), sources, procedure, key)
    metric = problem.form("metric", procedure.metric, procedure, mapping)
    return problem.run(metric, procedure, mapping)
