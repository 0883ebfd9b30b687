import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict

import tcrjax as tcr

RANDOM = np.random.default_rng(0)
LABEL, TAG = RANDOM.integers(0, 2, 200), RANDOM.integers(0, 3, (200, 8))
SENTENCES, TOKENS = RANDOM.normal(size=(200, 1, 32)), RANDOM.normal(size=(200, 8, 32))
SOURCE = np.arange(1600) // 8


@pytest.mark.parametrize("context", [0.5, 1, 3])
def test_a_random_label_of_sentences_scores_0_however_much_their_tokens_share(context):
    states = context * SENTENCES + TOKENS
    assert tcr.describe(states, LABEL, tcr.MSE(adjusted=True)).scores[0] > 0.02 * context
    assert tcr.describe(states, LABEL, held_out=True).scores[0] < 0.005


def test_a_real_label_scores_scikit_learns_r_squared_by_group():
    states = SENTENCES + TOKENS
    states[..., 0] += 3 * LABEL[:, None]
    flat, labels = states.reshape(-1, 32), LABEL.repeat(8)
    guess = cross_val_predict(Ridge(100), flat, labels, groups=SOURCE, cv=GroupKFold(5))
    found = tcr.describe(states, LABEL, held_out=True).scores
    assert_allclose(found, r2_score(labels, guess), atol=0.03)
    assert_allclose(tcr.describe(flat, labels, source=SOURCE.astype(float) + 1e3).scores, found)
    traced = jax.jit(lambda x: tcr.describe(x, LABEL, held_out=True).scores)(states)
    assert_allclose(traced, found, 1e-4)


def test_masked_labels_and_several_concepts():
    states = SENTENCES + TOKENS + 4 * np.eye(32)[TAG]
    partly = tcr.labels(np.where(np.arange(8) < 4, TAG, -100), ignore=-100)
    found = tcr.describe(states, {"a": partly, "b": LABEL, "c": TAG}, held_out=True)
    alone = tcr.describe(states[:, :4], TAG[:, :4], held_out=True).scores[0]
    assert_allclose(found.scores[:2], [alone, 0], atol=0.005)
    assert alone > 0.6 and found.interactions[0, 2] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": np.arange(200) % 4}, "at least 5 sources"),
        ({"held_out": True, "score": tcr.BCE()}, "plain R²"),
        ({"held_out": True, "given": TAG}, "no `given`"),
    ],
)
def test_what_cannot_be_held_out_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tcr.describe(TOKENS, LABEL, **options)
