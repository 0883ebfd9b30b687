import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.rows import correlated

KEY = jax.random.key(0)
FEATURES, CONCEPT, TASK, _ = correlated()
PAIR = {"concept": CONCEPT, "task": TASK}


def test_bands_cover_the_population_score_despite_the_in_sample_bias():
    random = np.random.default_rng(0)
    features = random.normal(size=(40, 120, 15)).astype(np.float32)
    noise = random.normal(size=(40, 120, 2)).astype(np.float32)
    concepts = noise + features[..., :1] * np.float32([0.75, 0])
    truth = np.array([0.75**2 / (1 + 0.75**2), 0])
    keys = jax.random.split(KEY, 40)
    bands = jax.vmap(lambda x, c, key: tcr.bootstrap(x, c, key=key, resamples=100))(
        features, concepts, keys
    )
    lower, upper, scores = map(np.asarray, (bands.lower, bands.upper, bands.described.scores))
    assert (((lower <= truth) & (truth <= upper)).mean(axis=0) >= 0.85).all()
    assert (upper - lower).mean() < 0.4
    # The control: taken at face value, the score of pure noise is far from 0.
    assert scores[:, 1].mean() > 0.1
    assert np.asarray(bands.clear)[:, 1].mean() <= 0.05
    # The 95th percentile of R² under independence is that of Beta(15 / 2, 104 / 2).
    assert_allclose(np.asarray(bands.chance).mean(), 0.203, atol=0.015)


def test_a_copy_of_a_concept_scores_high_but_does_not_stand_clear():
    bands = tcr.bootstrap(FEATURES, {"concept": CONCEPT, "task": CONCEPT}, key=KEY)
    assert (bands.lower > 0.5).all()
    assert bands.clear.sum() == 1
    distinct = tcr.bootstrap(FEATURES, PAIR, key=KEY)
    assert distinct.clear.all() and distinct.status == tcr.Status.OK
    assert_allclose(distinct.described.diagram, tcr.describe(FEATURES, PAIR).diagram, atol=1e-5)


@pytest.mark.slow
def test_a_perfect_fit_to_too_few_rows_is_noise():
    bands = tcr.bootstrap(FEATURES, PAIR, key=KEY, weights=np.arange(200) < 5)
    assert_allclose(bands.described.scores, 1, atol=1e-4)
    assert not bands.clear.any() and not bands.lower.any()


def test_masked_rows_count_for_nothing():
    weights = np.arange(200) % 4 == 0
    spoiled = np.where(weights[:, None], FEATURES, np.float32("nan"))
    few, many = (
        tcr.bootstrap(spoiled, PAIR, key=KEY, weights=weights),
        tcr.bootstrap(FEATURES, PAIR, key=KEY),
    )
    assert few.status == tcr.Status.OK
    assert 1.3 < few.radius / many.radius < 3
    assert_allclose(few.chance, 0.187, atol=0.04)  # of Beta(4 / 2, 45 / 2)


@pytest.mark.slow
def test_tokens_are_drawn_with_their_sequence():
    tokens = np.repeat(FEATURES[:, None], 5, axis=1)
    copies, rows = (tcr.bootstrap(x, PAIR, key=KEY) for x in (tokens, FEATURES))
    assert_allclose(copies.radius, rows.radius, rtol=1e-3)
    assert_allclose(copies.chance, rows.chance, rtol=1e-3)


@pytest.mark.parametrize("options", [{"key": None}, {"level": 95}, {"resamples": 1}])
def test_refusals(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tcr.bootstrap(FEATURES, PAIR, **{"key": KEY} | options)
