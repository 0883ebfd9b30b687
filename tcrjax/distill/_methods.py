"""The distillation methods, each as γ · cross-entropy + α · KD + β · a term of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import as_numbers, precise, widen
from tcrjax.editing import linear
from tcrjax.numerics import unit_rows
from tcrjax.transfer import Bank, loss

from ._layers import ConvNorm, conv_norm, initialise, update_running
from ._networks import Activations

HINT_STAGE = 1


def kd_loss(
    student: Float[Array, "... c"], teacher: Float[Array, "... c"], temperature: Any = 4.0
) -> Float[Array, ""]:
    """Hinton et al. (2015): the mean divergence between softened logits, times `temperature`².

    >>> float(tcr.distill.kd_loss(features, features))
    0.0
    """
    logits = as_numbers(student, "student"), as_numbers(teacher, "teacher")
    if logits[0].shape != logits[1].shape:
        raise ValueError(
            f"`student` has shape {logits[0].shape}, but `teacher` has {logits[1].shape}. Pass "
            "logits of the same rows and classes."
        )
    own, wanted = (jax.nn.log_softmax(widen(part) / temperature) for part in logits)
    return temperature**2 * (jnp.exp(wanted) * (wanted - own)).sum(axis=-1).mean()


@precise
def spkd_loss(student: Float[Array, "n ..."], teacher: Float[Array, "n ..."]) -> Float[Array, ""]:
    """Tung and Mori (2019): the difference between the similarities of a batch's images."""
    flat = (maps.reshape(len(maps), -1) for maps in (student, teacher))
    own, wanted = (unit_rows(rows @ rows.T) for rows in flat)
    return ((own - wanted) ** 2).mean()


class Extras(NamedTuple):
    """What a method carries beside the student: a trained adapter, or a bank."""

    adapter: Any = None
    bank: Bank | None = None


class Objective(eqx.Module):
    """What a student minimises. `reference` is the teacher's TCR, or TopKD's RipsNet."""

    method: str = eqx.field(static=True)
    beta: float = 0.0
    reference: Any = None
    concepts: Any = None  # TCR's: the teacher's codes, one row for each image


Term = tuple[Float[Array, ""], Extras]


def _fitnet(
    student: Activations, teacher: Activations, objective: Objective, extras: Extras
) -> Term:
    seen: dict[str, Any] = {}
    guess = jax.nn.relu(extras.adapter(student.maps[HINT_STAGE], seen))
    error = ((guess - teacher.maps[HINT_STAGE]) ** 2).mean()
    return error, update_running(extras, seen)


def _spkd(student: Activations, teacher: Activations, objective: Objective, extras: Extras) -> Term:
    return spkd_loss(student.maps[-1], teacher.maps[-1]), extras


def _topkd(
    student: Activations, teacher: Activations, objective: Objective, extras: Extras
) -> Term:
    cloud = student.features if extras.adapter is None else extras.adapter.apply(student.features)
    return (
        (objective.reference(cloud) - objective.reference(teacher.features)) ** 2
    ).mean(), extras


def _tcr(student: Activations, teacher: Activations, objective: Objective, extras: Extras) -> Term:
    assert extras.bank is not None
    value, bank = loss(extras.bank, student.features, objective.concepts, objective.reference)
    return value, Extras(bank=bank)


def regressor(student: Activations, teacher: Activations, key: PRNGKeyArray) -> ConvNorm:
    """FitNet's map between hint layers. Its bias is left out, as normalising would remove it."""
    *own, inputs = student.maps[HINT_STAGE].shape[1:]
    *wanted, outputs = teacher.maps[HINT_STAGE].shape[1:]
    shapes: dict[tuple[float, ...], Any] = {
        (1, 1): (1,),
        (2, 2): (3, 2),
        (0.5, 0.5): (4, 2, "transposed"),
    }
    ratios = own[0] / wanted[0], own[1] / wanted[1]
    if ratios not in shapes:
        raise ValueError(
            f"FitNet needs hint maps within a factor of 2, but the student's are {own} and the "
            f"teacher's {wanted}. Use other networks, or leave fitnet out of --methods."
        )
    return initialise(conv_norm(("hint",) * 2, inputs, outputs, *shapes[ratios]), key, he=False)


def _widener(student: Activations, teacher: Activations, key: PRNGKeyArray) -> Any:
    own, wanted = student.features.shape[1], teacher.features.shape[1]
    return None if own == wanted else linear(own, wanted, key=key)


class Method(NamedTuple):
    """`adapter` builds the trained part of `Extras` from the shapes of both networks' outputs."""

    gamma: float
    alpha: float
    term: Callable[[Activations, Activations, Objective, Extras], Term] | None = None
    adapter: Callable[[Activations, Activations, PRNGKeyArray], Any] | None = None


METHODS = {
    "student": Method(1, 0),
    "kd": Method(0.1, 0.9),
    "fitnet": Method(1, 0, _fitnet, regressor),
    "spkd": Method(1, 0, _spkd),
    "topkd": Method(0.1, 0.9, _topkd, _widener),
    "tcr": Method(0.1, 0.9, _tcr),
}
