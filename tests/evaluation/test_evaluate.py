import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score, r2_score, recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tcrjax as tcr
from tcrjax.datasets import split_codes
from tcrjax.evaluation import conditional_leakage, evaluate, linear_cka, mlp_leakage
from tests.oracles import logistic
from tests.rows import correlated, three_classes

FEATURES, CONCEPT, TASK, SPLIT = correlated()
KINDS = three_classes(FEATURES)
TRAIN, VAL, TEST = (name == SPLIT for name in ("train", "val", "test"))


def predictions(features, classes, rows=True, balanced=False):
    """The protocol in scikit-learn: every row's class, by the probe best on validation rows."""

    def fit(C):
        probe = logistic(C=C, tol=1e-10, class_weight="balanced" if balanced else None)
        return make_pipeline(StandardScaler(), probe).fit(
            features[TRAIN & rows], classes[TRAIN & rows]
        )

    def merit(guess):
        average = "macro" if balanced else "micro"
        return recall_score(classes[VAL & rows], guess[VAL & rows], average=average)

    return max((fit(C).predict(features) for C in (0.01, 0.1, 1, 10, 100)), key=merit)


def leakage(classes, guess, rows=TEST):
    return balanced_accuracy_score(classes[rows], guess[rows], adjusted=True)


def test_every_figure_equals_scikit_learn():
    result = evaluate(FEATURES, CONCEPT, task=TASK, split=SPLIT)
    right = predictions(FEATURES, TASK) == TASK
    groups = [[right[TEST & (y == TASK) & (c == CONCEPT)] for c in (0, 1)] for y in (0, 1)]
    rates = np.array([[group.mean() for group in row] for row in groups])
    assert_allclose(result.test.group_accuracy, rates, 1e-6)
    assert result.test.group_counts.tolist() == [[len(group) for group in row] for row in groups]
    assert_allclose([result.wga, result.accuracy], [rates.min(), right[TEST].mean()], 1e-6)
    assert_allclose(result.tpr_gap, np.sqrt((np.diff(rates) ** 2).mean()), 1e-5)
    assert result.wga < result.accuracy
    wilson = binomtest(right[TEST].sum(), TEST.sum()).proportion_ci(method="wilson")
    assert_allclose(result.test.accuracy_interval, wilson, 1e-5)
    guess = predictions(FEATURES, CONCEPT)
    for metrics, rows in ((result.train, TRAIN), (result.val, VAL), (result.test, TEST)):
        assert_allclose(metrics.leakage, leakage(CONCEPT, guess, rows), atol=1e-6)
        assert metrics.leakage_interval[0] < metrics.leakage <= metrics.leakage_interval[1]


def test_many_classes_and_several_concepts_with_a_continuous_one():
    age = FEATURES[:, 2] + np.random.default_rng(0).normal(size=200)
    result = evaluate(FEATURES, {"age": age, "kind": KINDS}, task=KINDS, split=SPLIT)
    guess = predictions(FEATURES, KINDS)
    errors = (age - LinearRegression().fit(FEATURES[TRAIN], age[TRAIN]).predict(FEATURES))[TEST]
    explained = 1 - (errors**2).sum() / ((age[TEST] - age[TRAIN].mean()) ** 2).sum()
    assert_allclose(result.test.leakages, [explained, leakage(KINDS, guess)], atol=1e-5)
    assert result.leakage == result.test.leakages.max()
    # Task and concept coincide, so six groups are empty: shown as such, and not the worst.
    assert (np.isnan(result.test.group_accuracy) == ~np.eye(3, dtype=bool)).all()
    assert_allclose(result.wga, recall_score(KINDS[TEST], guess[TEST], average=None).min(), 1e-6)


@pytest.mark.slow
def test_traced_splits_and_a_bad_element():
    batch = np.stack([FEATURES, FEATURES])
    batch[1, 0, 0] = np.nan
    run = jax.vmap(lambda x, split: evaluate(x, CONCEPT, task=TASK, split=split), (0, None))
    traced, plain = (
        jax.jit(run)(batch, split_codes(SPLIT)),
        evaluate(FEATURES, CONCEPT, task=TASK, split=SPLIT),
    )
    assert_allclose(traced.wga, [plain.wga, np.nan], 1e-6)
    assert_allclose(traced.leakage, [plain.leakage, np.nan], 1e-6)
    assert traced.status.tolist() == [0, tcr.Status.NON_FINITE]


def test_after_leace_a_probe_of_exactly_balanced_classes_does_not_read_rounding():
    concept = np.arange(200) % 2
    features = FEATURES + np.float32(3) * concept[:, None].astype("f4")
    erased = tcr.erasers.leace(features[TRAIN], concept[TRAIN])(features)
    result = evaluate(erased, concept, task=TASK, split=SPLIT)
    assert result.train.leakage == result.val.leakage == result.leakage == 0


def test_conditional_leakage_equals_one_balanced_probe_per_task_class():
    guess = np.where(
        TASK, *(predictions(FEATURES, CONCEPT, y == TASK, balanced=True) for y in (1, 0))
    )
    found = conditional_leakage(FEATURES, CONCEPT, task=TASK, split=SPLIT)
    assert_allclose(found, leakage(CONCEPT, guess), atol=1e-6)
    assert found > 0.5


def test_the_mlp_reads_what_a_linear_probe_cannot_and_not_noise():
    signs = np.random.default_rng(0).choice([-1, 1], (200, 2))
    features = (FEATURES / 10 + np.tile(signs, 2)).astype("f4")
    exclusive_or, arguments = (
        (signs.prod(1) > 0).astype(int),
        {"split": SPLIT, "key": jax.random.key(0)},
    )
    assert mlp_leakage(features, exclusive_or, **arguments) > 0.95
    assert abs(evaluate(features, exclusive_or, task=TASK, split=SPLIT).leakage) < 0.5
    assert (
        abs(mlp_leakage(features, np.random.default_rng(1).integers(0, 2, 200), **arguments)) < 0.3
    )


def test_cka_equals_its_kernel_definition():
    other = np.tanh(FEATURES[:, ::-1] ** 2)
    centring = np.eye(200) - 1 / 200
    a, b = (centring @ x @ x.T @ centring for x in (FEATURES, other))
    expected = np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
    assert_allclose(linear_cka(FEATURES * 1e12, other), expected, 1e-4)
    assert expected < 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": np.where(VAL, "holdout", SPLIT)}, "'holdout' in row 100"),
        ({"split": np.where(TEST, "val", SPLIT)}, "no 'test' rows"),
        ({"split": SPLIT[1:]}, "`split` has shape"),
        ({"task": FEATURES[:, 0]}, "`task` must be one column of classes"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(FEATURES, CONCEPT, **{"task": TASK, "split": SPLIT} | arguments)


def test_retained_is_the_held_out_variance_explained():
    features, concept, task, split = correlated()
    edited = np.tanh(features) * np.float32([1, 1, 0, 1])
    train, test = split == "train", split == "test"
    guess = LinearRegression().fit(edited[train], features[train]).predict(edited[test])
    found = tcr.evaluation.evaluate(edited, concept, task=task, split=split, original=features)
    expected = r2_score(features[test], guess, multioutput="variance_weighted")
    assert_allclose(found.retained, expected, 1e-4)
    assert expected < 0.9
