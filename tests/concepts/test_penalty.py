import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist
from scipy.stats import rankdata
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

import tcrjax as tcr
from tcrjax.transfer import linen as linen_glue
from tcrjax.transfer import nnx as nnx_glue
from tests.oracles import directional_slope, r_squared
from tests.rows import correlated, spread_apart, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
FLAGS, GIVEN, THREE = CONCEPT == 1, TASK == 1, three_classes(FEATURES)


def by_definition(rows, concept, task):
    """In float64 by SciPy, with a symmetric root and a loop over the pairs of classes."""
    rows = np.array(rows, float)
    for label in np.unique(task):
        rows[task == label] -= rows[task == label].mean(0)
    rows /= rows.std(0)
    values, vectors = np.linalg.eigh(rows.T @ rows / len(rows))
    rows = rows @ vectors / np.sqrt(values + 0.05)
    variance, gaps, sizes = rows.var(0).sum(), [], []

    def kernel(squares):
        return sum(np.exp(-squares / (2.0**j * variance)) for j in range(-2, 3)).mean()

    def mmd(a, b):
        within = kernel(pdist(a, "sqeuclidean")) + kernel(pdist(b, "sqeuclidean"))
        return within - 2 * kernel(cdist(a, b, "sqeuclidean"))

    for label in np.unique(task):
        parts = [rows[(task == label) & (concept == own)] for own in np.unique(concept)]
        if pairs := list(itertools.combinations([own for own in parts if len(own) > 1], 2)):
            gaps.append(np.mean(list(itertools.starmap(mmd, pairs))))
            sizes.append((task == label).sum())
    return variance**0.5 * np.average(gaps, weights=sizes)


@jax.jit
def slope(hidden, concept=FLAGS, given=GIVEN, weights=None):
    return jax.value_and_grad(tcr.penalty)(hidden, concept, given=given, weights=weights)


def check_against_definition(rows, concept, task):
    value, gradient = slope(rows, concept, task)
    assert_allclose(value, by_definition(rows, concept, task), rtol=1e-3, atol=1e-5)
    direction = np.random.default_rng(0).normal(size=rows.shape)
    wanted = directional_slope(lambda own: by_definition(own, concept, task), rows, direction)
    assert_allclose(np.vdot(gradient, direction), wanted, rtol=1e-2)


def test_value_and_gradient_match_the_definition():
    check_against_definition(FEATURES, FLAGS, GIVEN)
    assert (
        abs(by_definition(FEATURES, FLAGS, 0 * TASK) / slope(FEATURES, FLAGS, GIVEN)[0] - 1) > 0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1100, 4), (24, 40)], ids=["in blocks", "wide"])
def test_long_and_wide_batches_match_the_definition(shape):
    features, concept, task, _ = correlated(1, *shape)
    check_against_definition(features, concept == 1, task == 1)


def test_many_classes_and_continuous_concepts_add_up_and_are_scores():
    values = FEATURES[:, 2].round(1) ** 2  # with ties
    quartiles = np.zeros(200, int)
    for own in (GIVEN, ~GIVEN):
        quartiles[own] = 4 * (rankdata(values[own]) - 0.5) / own.sum()
    concepts = {"three": THREE, "values": values}
    wanted = [by_definition(FEATURES, own, TASK) for own in (THREE, quartiles)]
    assert_allclose(tcr.penalty(FEATURES, concepts, given=TASK), sum(wanted), rtol=1e-3)
    described = tcr.describe(FEATURES, concepts, tcr.Dependence(), given=TASK)
    assert_allclose(described.scores, wanted, rtol=1e-3)
    assert_allclose(tcr.loss(described, tcr.erase("three"), q=1), wanted[0], rtol=1e-3)


def test_no_column_can_hide_by_shrinking():
    wanted = slope(FEATURES, FLAGS, GIVEN)[0]
    for moved in (1e-12 * FEATURES, FEATURES * np.float32([1e-6, 1e3, 1, 1]), FEATURES + 300):
        assert_allclose(slope(moved, FLAGS, GIVEN)[0], wanted, rtol=1e-3)


def test_small_batches_are_unbiased_and_finite_though_they_lack_groups():
    random = np.random.default_rng(0)
    hidden = random.normal(size=(2000, 16, 4)).astype(np.float32)
    rare, task = random.random((2, 2000, 16)) < np.array([0.15, 0.5])[:, None, None]
    hidden[..., 0] += 3 * task
    rare[0], task[1] = False, True
    hidden[2] = 7
    values, gradients = jax.vmap(slope)(hidden, rare, task)
    assert np.isfinite(gradients).all() and values[0] == 0 and not gradients[0].any()
    error = values.std() / len(values) ** 0.5
    assert abs(values.mean()) < 3 * error
    hidden[..., 1] += rare
    assert jax.vmap(slope)(hidden, rare, task)[0].mean() > 6 * error


def test_weights_repeat_rows_and_unlabelled_rows_are_left_out():
    weights = np.tile(np.float32([2, 0, 1, 1]), 50)
    repeated = np.repeat(np.arange(200), weights.astype(int))
    spoiled = np.where(weights[:, None] == 0, np.float32("nan"), FEATURES)
    labels = tcr.labels(CONCEPT, ignore=-100)
    value, gradient = slope(spoiled, labels, GIVEN, weights)
    assert_allclose(
        value, by_definition(FEATURES[repeated], CONCEPT[repeated], TASK[repeated]), 1e-3
    )
    assert not gradient[weights == 0].any()

    some, ones = np.arange(200) % 3 > 0, np.ones(200, np.float32)
    labels = tcr.labels(np.where(some, CONCEPT, -100), ignore=-100)
    wanted = by_definition(FEATURES[some], CONCEPT[some], TASK[some])
    for weights in (ones, ones / 200):
        assert_allclose(slope(FEATURES, labels, GIVEN, weights)[0], wanted, rtol=1e-3)
    unlabelled = eqx.tree_at(lambda own: own.known, labels, 0 * ones > 1)
    for value, gradient in [
        slope(FEATURES, unlabelled, GIVEN, ones),
        slope(FEATURES, labels, GIVEN, 0 * ones),
    ]:
        assert value == 0 and not gradient.any()


def test_bfloat16_tokens_split_over_an_axis_give_the_whole_batchs_penalty():
    rounded = jnp.asarray(FEATURES, jnp.bfloat16)
    wanted = by_definition(rounded.astype(np.float32), CONCEPT, TASK)

    def shard(hidden, concept, task):
        return tcr.penalty(hidden, concept, given=task, axis_name="data")

    parts = rounded.reshape(2, 10, 10, 4), FLAGS.reshape(2, 10, 10), GIVEN.reshape(2, 10, 10)
    values = jax.vmap(shard, axis_name="data")(*parts)
    assert values.dtype == np.float32
    assert_allclose(values, [wanted] * 2, rtol=1e-3)


def test_nan_is_never_a_plausible_penalty():
    assert np.isnan(slope(FEATURES * np.float32([1, 1, 1, np.nan]), FLAGS, GIVEN)[0])
    values = np.where(np.arange(200) == 3, np.nan, FEATURES[:, 0])
    assert np.isnan(jax.jit(tcr.penalty)(FEATURES, values))


def test_the_gradient_never_holds_all_pairs():
    rows, flags = jnp.zeros((8192, 4)), jnp.zeros(8192, bool)
    program = slope.lower(rows, flags, flags).compile()
    assert (
        program.memory_analysis().temp_size_in_bytes < 8192**2 * 4 / 4
    )  # a quarter of one matrix of all pairs


def test_mistakes_are_named():
    memory = tcr.init_memory(8, 4)
    for call, message in [
        (lambda: tcr.penalty(FEATURES, CONCEPT, given=FEATURES[:, 0]), "Bin it"),
        (lambda: tcr.penalty(FEATURES[:, 0], CONCEPT), "`hidden` must have shape"),
        (lambda: jax.jit(tcr.penalty)(FEATURES, CONCEPT), r"tcr.labels\(concept, num_classes"),
        (lambda: memory.penalty(FEATURES, CONCEPT), "same classes in every batch"),
        (lambda: memory.penalty(FEATURES[:, :3], FLAGS), "layer's `dim`"),
        (lambda: memory.describe(FEATURES, dict.fromkeys("abc", FLAGS)), "`num_concepts`"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@jax.jit
def remembering(memory, hidden, concept, given):
    def term(hidden):
        return memory.penalty(hidden, concept, given=given)

    return jax.value_and_grad(term, has_aux=True)(hidden)


def test_a_memory_gives_the_penalty_and_the_scaled_gradient_of_its_latest_rows():
    memory, three = tcr.init_memory(80, 4), tcr.labels(THREE)
    for rows in np.arange(200).reshape(5, 40):
        (value, memory), gradient = remembering(memory, FEATURES[rows], three[rows], GIVEN[rows])
        seen = slice(max(rows[0] - 80, 0), rows[-1] + 1)
        assert_allclose(value, by_definition(FEATURES[seen], THREE[seen], TASK[seen]), rtol=1e-3)
    direction = np.random.default_rng(0).normal(size=(40, 4))
    wanted = directional_slope(
        lambda own: by_definition(np.r_[FEATURES[80:160], own], THREE[80:], TASK[80:]),
        FEATURES[160:],
        direction,
    )
    assert_allclose(np.vdot(gradient, direction), 3 * wanted, rtol=1e-2)

    (value, after), _ = remembering(memory, FEATURES[rows] * np.nan, three[rows], GIVEN[rows])
    assert np.isnan(value)
    restored = serialization.from_bytes(tcr.init_memory(80, 4), serialization.to_bytes(after))
    jax.tree.map(assert_array_equal, restored, memory)


@pytest.mark.slow
def test_the_flax_modules_carry_the_memory_only_while_training():
    batches = [(FEATURES[own], FLAGS[own], GIVEN[own]) for own in np.arange(80).reshape(2, 40)]
    wanted = by_definition(FEATURES[:80], CONCEPT[:80], TASK[:80])
    module, call = nnx_glue.Penalty(80, 4), nnx.jit(lambda own, h, c, t: own(h, c, given=t))
    assert_allclose([call(module, *own) for own in batches][-1], wanted, rtol=1e-3)
    module.eval()
    call(module, *batches[0])
    assert_array_equal(module.bank.get_value().hidden, FEATURES[:80])
    assert not nnx.state(module, nnx.Param)

    module = linen_glue.Penalty(80)
    variables = module.init(jax.random.key(0), *batches[0][:2], given=batches[0][2])
    for hidden, concept, task in batches:
        value, variables = module.apply(variables, hidden, concept, given=task, mutable=["bank"])
    assert_allclose(value, wanted, rtol=1e-3)


def descended(objective, start, carried, batches):
    """The parameters after Adam's steps. `objective` also returns what it carries."""
    adam = optax.adam(optax.cosine_decay_schedule(0.03, len(batches)))

    def step(state, rows):
        parameters, moments, carried = state
        slopes, carried = jax.grad(objective, has_aux=True)(parameters, carried, rows)
        updates, moments = adam.update(slopes, moments)
        return (optax.apply_updates(parameters, updates), moments, carried), None

    return jax.lax.scan(step, (start, adam.init(start), carried), batches)[0][0]


@pytest.mark.slow
def test_training_removes_a_nonlinear_leak_and_keeps_the_task():
    features, concept, task, _ = spread_apart()
    inputs, flags, given = map(jnp.asarray, (features, concept == 1, task == 1))
    batches = np.random.default_rng(0).integers(3000, size=(400, 64))

    def train(weight):
        def objective(matrix, _, rows):
            hidden = inputs[rows] @ matrix
            error = optax.sigmoid_binary_cross_entropy(hidden.sum(1) - 2, given[rows]).mean()
            return error + weight * tcr.penalty(hidden, flags[rows], given=given[rows]), None

        start = jnp.array([[0.1, -0.1], [0.5, 0.2], [0.2, -0.3], [-0.4, 0.4]])
        return inputs @ descended(objective, start, None, batches)

    def accuracy(model, hidden, labels):
        return model.fit(hidden[3000:4500], labels[3000:4500]).score(hidden[4500:], labels[4500:])

    plain, penalised = np.asarray(jax.vmap(train)(jnp.array([0.0, 1.0])))
    attacker = QuadraticDiscriminantAnalysis()
    assert (
        accuracy(attacker, penalised, concept) < 0.54 and accuracy(attacker, plain, concept) > 0.65
    )
    assert accuracy(LogisticRegression(), penalised, task) > 0.9


@pytest.mark.slow
def test_disentangle_and_preserve_work_on_batches_of_eight():
    features, concept, task, _ = spread_apart()
    inputs, pair = (
        jnp.asarray(features),
        {"a": jnp.asarray(concept == 1), "b": jnp.asarray(task == 1)},
    )
    start = jnp.array([[1, 0], [1, 0.1], [0, 1], [0, 0]])
    reference = tcr.describe(inputs, pair)
    target = tcr.disentangle("a", "b") + tcr.preserve("a", "b")

    def objective(matrix, memory, rows):
        labels = {name: own[rows] for name, own in pair.items()}
        described, memory = memory.describe(inputs[rows] @ matrix, labels)
        return tcr.loss(described, target, reference), memory

    batches = np.random.default_rng(0).integers(3000, size=(600, 8))
    matrix = descended(objective, start, tcr.init_memory(120, 2, 2), batches)
    before, after = (np.asarray(inputs[3000:] @ own) for own in (start, matrix))
    for labels in (concept[3000:], task[3000:]):
        assert r_squared(after, labels) > 0.62 and r_squared(before, labels) < 0.45
    fitted = [
        LogisticRegression().fit(after, own[3000:]).decision_function(after)
        for own in (concept, task)
    ]
    assert np.corrcoef(fitted)[0, 1] ** 2 < 0.05


def test_sampling_weights_even_out_groups():
    for power, sizes in [(1, np.ones(4)), (0.5, np.bincount(2 * TASK + CONCEPT) ** 0.5)]:
        chances = tcr.sampling_weights(CONCEPT, given=TASK, power=power)
        assert_allclose(np.bincount(2 * TASK + CONCEPT, chances), sizes / sizes.sum())
    some = tcr.labels([0, 0, 1, -1], ignore=-1)
    assert_allclose(tcr.sampling_weights({"a": some}, power=1), [3 / 16, 3 / 16, 3 / 8, 1 / 4])
    with pytest.raises(ValueError, match="Bin continuous"):
        tcr.sampling_weights(FEATURES[:, 0])
