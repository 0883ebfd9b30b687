"""Cut an eraser that was fitted in rounds down to its first rounds."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tcrjax.core import check_count, compiled
from tcrjax.editing import Projection, Shift

from ._catalogue import CATALOGUE
from ._eraser import Eraser
from ._projections import project_out


def first_rounds(eraser: Eraser, rounds: int) -> Eraser:
    """What `inlp` or `obliviator` would have returned for fewer `rounds`, without a new fit.

    `eraser` is one fitted eraser that ends in either method, such as "tcr-dis+inlp".

    >>> eraser = tcr.erasers.inlp(features, concept, rounds=2)
    >>> round(float(jnp.trace(tcr.erasers.first_rounds(eraser, 1)(jnp.eye(4)))))
    3
    """
    method = eraser.method.split("+")[-1]
    if not (method in CATALOGUE and CATALOGUE[method].rounds) or eraser.status.ndim:
        raise ValueError(
            f"`eraser` must be one fit that ends in `inlp` or `obliviator`, but is "
            f"{eraser.method!r} with the batch shape {eraser.status.shape}."
        )
    suffix = "rounds" if method == eraser.method else f"{method}.rounds"
    name = max((name for name in eraser.settings if name.endswith(suffix)), key=len)
    fitted, rounds = int(eraser.settings[name]), check_count(rounds, "rounds")
    if rounds > fitted:
        raise ValueError(f"`rounds` is {rounds}, but the eraser has only {fitted}. Fit more.")

    if isinstance(end := eraser.stages[-1], Shift):
        shorter = first_rounds(dataclasses.replace(eraser, stages=eraser.stages[:-1]), rounds)
        return dataclasses.replace(shorter, stages=(*shorter.stages, end))
    *earlier, last = eraser.stages
    if isinstance(last, Projection):
        # Later directions are zeroed, not dropped, so that all prefixes share compiled code.
        columns = last.read.shape[1]
        played = np.arange(columns)[None] < columns // fitted * rounds
        stages = (*earlier, compiled(project_out)(jnp.where(played, last.read, 0)))
    else:
        stages = eraser.stages[: len(eraser.stages) - fitted + rounds]
    history = eraser.history
    if history is not None and method == eraser.method:
        history = history[: len(history) // fitted * rounds]
    settings = eraser.settings | {name: jnp.asarray(rounds)}
    return dataclasses.replace(eraser, stages=stages, settings=settings, history=history)
