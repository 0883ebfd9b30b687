import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import leace_map, r_squared
from tests.rows import C, X, correlated

FEATURES, CONCEPT, TASK, _ = correlated()
PAIR = {"concept": CONCEPT, "task": TASK}


def test_arrays_frames_and_token_axes_agree():
    expected = tcr.describe(FEATURES, PAIR).diagram
    columns = np.stack([CONCEPT, TASK], axis=1)
    for features, concepts in [
        (FEATURES, columns),
        (FEATURES, tcr.labels(columns)),
        (FEATURES, pd.DataFrame({"task": TASK, "concept": CONCEPT})),
        (FEATURES.reshape(20, 10, 4), columns.reshape(20, 10, 2)),
    ]:
        assert_allclose(tcr.describe(features, concepts).diagram, expected, atol=1e-6)
    per_sequence = tcr.describe(FEATURES.reshape(20, 10, 4), TASK[:20]).scores
    assert_allclose(per_sequence, [r_squared(FEATURES, TASK[:20].repeat(10))], atol=1e-5)


@pytest.mark.parametrize("masked_row", [(2, 0), (50, -50), (np.nan, np.inf)])
def test_weights_are_repeated_rows_and_zero_masks(masked_row):
    features, weights = X.copy(), [2, 1, 0, 1, 3, 1]
    features[2] = masked_row
    described = tcr.describe(features, ["u", "u", None, "v", "v", "v"], weights=weights)
    assert_allclose(described.scores, [0.700882], atol=1e-5)


def test_ignored_labels_mask_their_own_concept_alone():
    known = np.arange(200) % 3 > 0
    partial = tcr.labels(np.where(known, CONCEPT, -100), ignore=-100)
    overlap, interference = (
        tcr.describe(FEATURES, {"concept": partial, "task": TASK}, interaction=interaction)
        for interaction in (tcr.Overlap(), tcr.Interference())
    )
    own, other = r_squared(FEATURES[known], CONCEPT[known]), r_squared(FEATURES, TASK)
    assert_allclose(overlap.scores, [own, other], atol=1e-5)
    assert abs(own - r_squared(FEATURES, CONCEPT)) > 1e-3

    def fitted(rows, values):
        return FEATURES @ np.linalg.lstsq(FEATURES[rows] - FEATURES[rows].mean(0), values[rows])[0]

    correlation = np.corrcoef(fitted(known, CONCEPT), fitted(slice(None), TASK))[0, 1]
    assert_allclose(overlap.interactions[0, 1], correlation**2, atol=1e-4)
    kept = [
        r_squared(leace_map(FEATURES[known], CONCEPT[known])(FEATURES), TASK) / other,
        r_squared(leace_map(FEATURES, TASK)(FEATURES[known]), CONCEPT[known]) / own,
    ]
    assert_allclose(interference.interactions[0, 1], 1 - np.mean(kept), atol=1e-4)


def test_one_feature_is_wholly_shared():
    described = tcr.describe(FEATURES[:, :1], PAIR, interaction=tcr.Interference())
    assert_allclose(described.interactions, 1)


def test_vmap_over_weights_with_one_bad_element():
    weights = np.random.default_rng(0).poisson(1, (3, 200)).astype("f4")
    weights[2] = np.nan
    batch = jax.vmap(lambda w: tcr.describe(FEATURES, PAIR, weights=w))(weights)
    assert batch.status.tolist() == [0, 0, tcr.Status.NON_FINITE]
    assert np.isnan(batch.diagram[2]).all()
    for diagram, own in zip(batch.diagram[:2], weights, strict=False):
        assert_allclose(diagram[:, 1], [r_squared(FEATURES, c, own) for c in PAIR.values()], 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": np.where(X == 3, np.nan, X)}, r"`features`.*row 3"),
        ({"features": X[:, 0]}, r"`features`.*\[:, None\]"),
        ({"features": X * 1e20}, "Rescale"),
        ({"features": [["a", "b"]] * 6}, "only numbers"),
        ({"concepts": C[:5]}, r"`concepts` has shape \(5,\)"),
        ({"concepts": {"a": C, "b": C[:5]}}, r"`concepts\['b'\]`"),
        ({"concepts": {}}, "empty"),
        ({"concepts": None}, "missing"),
        ({"weights": [1, 1, -1, 1, 1, 1]}, r"`weights`.*row 2"),
        ({"weights": np.zeros(6)}, "all 0"),
        ({"score": tcr.MSE}, "instance"),
        ({"interaction": "overlap"}, "`interaction`"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        tcr.describe(**{"features": X, "concepts": C} | arguments)


def test_a_score_of_ones_own_must_be_one_number():
    class ByColumn(tcr.Score):
        def __call__(self, features, concept, weights):
            return (concept[:, 0] @ features) ** 2

    with pytest.raises(ValueError, match=r"ByColumn.__call__` must return one number.*\(4,\)"):
        tcr.describe(FEATURES, CONCEPT, ByColumn())
