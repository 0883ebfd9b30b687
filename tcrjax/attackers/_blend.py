"""Turn an attacker's variants into one calibrated guess for each row."""

from collections.abc import Callable

import numpy as np
import scipy
from jaxtyping import Float

from ._trial import FOLDS, Trial, at_most

BLENDED_VALUES = 60_000  # the most rows × classes that fit a blend
PRIOR_ROWS = 20.0  # that pull a task class's threshold toward the common one

Inputs = Float[np.ndarray, "n m variants"]
Weights = Float[np.ndarray, "n"]
Guesses = Float[np.ndarray, "n k"]


def blend(scores: Float[np.ndarray, "variants n m"], trial: Trial) -> Guesses:
    """Logits under balanced classes, or predicted values. Each fold's blend is fitted on the rest.

    No variant may count negatively, so an attacker that found nothing guesses a constant.
    """
    guesses = np.zeros(trial.targets.shape)
    scores = np.ascontiguousarray(np.moveaxis(scores, 0, 2), float)
    for index in range(FOLDS if scores.size else 0):
        scored = trial.folds == index
        weights = trial.balanced(~scored)
        if not (scored.any() and weights.any()):
            continue
        inputs, used = _centred(scores, trial, weights), np.flatnonzero(weights)
        fewer, stands_for = at_most(trial.cells[used], BLENDED_VALUES // len(guesses.T), index)
        used = used[fewer]
        fit = _regressed if trial.continuous else _calibrated
        guess = fit(inputs[used], trial.take(used), weights[used] * stands_for)
        guesses[scored] = guess(inputs[scored])
    return guesses


def as_scores(guesses: Guesses, trial: Trial) -> Float[np.ndarray, "n m"]:
    """Guesses in the form of one variant, with one column for two classes."""
    return np.diff(guesses) if guesses.shape[1] == 2 and not trial.continuous else guesses


def _centred(scores: Inputs, trial: Trial, weights: Weights) -> Inputs:
    """Each variant at spread 1, with 0 about halfway between the classes in each task class."""
    flat = scores.reshape(len(scores), -1)
    flat = flat - weights @ flat / weights.sum()
    sums, squares = (np.bincount(trial.task, weights**power) for power in (1, 2))
    rows = sums**2 / np.maximum(squares, 1e-300)
    trust = (rows / (rows + PRIOR_ROWS))[trial.task, None]
    flat += trust * (trial.beyond_task(flat, weights) - flat)
    spread = np.sqrt((weights @ flat**2).reshape(scores.shape[1:]).mean(axis=0) / weights.sum())
    return flat.reshape(scores.shape) / np.where(spread > 1e-12, spread, np.inf)


def _regressed(inputs: Inputs, trial: Trial, weights: Weights) -> Callable[[Inputs], Guesses]:
    roots = np.sqrt(weights)[:, None]
    design = (inputs * roots[..., None]).reshape(-1, inputs.shape[2])
    # With few rows, or equal variants, the penalty keeps the solution unique.
    design = np.vstack([design, np.eye(inputs.shape[2])])
    targets = np.append(trial.targets * roots, np.zeros(inputs.shape[2]))
    mix = scipy.optimize.nnls(design, targets)[0]
    return lambda inputs: inputs @ mix


def _calibrated(inputs: Inputs, trial: Trial, weights: Weights) -> Callable[[Inputs], Guesses]:
    """Logistic regression with a slope for each variant and an intercept for each output."""
    _, outputs, variants = inputs.shape
    shares, targets = weights / weights.sum(), trial.targets.T
    ridge = (shares**2).sum()
    absent = np.where(trial.totals(weights) > 0, 0, -50.0)[trial.task].T

    def logits(parameters: np.ndarray, inputs: Inputs) -> Float[np.ndarray, "k n"]:
        found = (inputs.reshape(-1, variants) @ parameters[:variants]).reshape(-1, outputs)
        found = (found + parameters[variants:]).T
        return np.concatenate([0 * found, found]) if len(targets) == 2 else found

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(logits(parameters, inputs) + absent, axis=0)
        errors = ((np.exp(logs) - targets) * shares)[-outputs:]
        gradient = np.append(errors.T.ravel() @ inputs.reshape(-1, variants), errors.sum(axis=1))
        value = ridge * parameters @ parameters / 2 - (logs * targets).sum(axis=0) @ shares
        return value, gradient + ridge * parameters

    bounds = [(0, np.inf)] * variants + [(-np.inf, np.inf)] * outputs
    options = {"maxiter": 40, "ftol": 1e-6}
    start = np.zeros(len(bounds))
    best = scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, options=options).x
    return lambda inputs: logits(best, inputs).T * best[:variants].any()
