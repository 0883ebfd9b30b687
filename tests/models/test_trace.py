"""Scores and erasers from streamed moments, judged on the rows themselves."""

import equinox as eqx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import tcrjax as tcr
from tcrjax.models._trace import assign_folds
from tests.models.tokens import LENGTH, WIDTH, correlation
from tests.oracles import r_squared

MODEL, SITES = eqx.nn.Sequential([eqx.nn.Identity()]), ["layers.0"]
COUNT = 240


def states(seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(COUNT, LENGTH, WIDTH)).astype(np.float32), random


def in_batches(*arrays):
    """Of (inputs, concept) and perhaps sources."""

    def part(own, rows):
        return {k: v[rows] for k, v in own.items()} if isinstance(own, dict) else own[rows]

    return [[part(own, slice(i, i + 48)) for own in arrays] for i in range(0, COUNT, 48)]


def test_held_out_scores_are_those_of_probes_fitted_on_other_folds():
    rows, random = states()
    classes = np.digitize(rows[..., 0] + 0.5 * random.normal(size=rows.shape[:2]), [-0.5, 0.5])
    # The first batch has no gap, and the second lacks a class.
    partly = np.where(rows[..., 2] > 0, -100, np.digitize(rows[..., 0] + rows[..., 1], [-1, 1]))
    partly[:48], partly[48:96] = classes[:48], np.minimum(partly[48:96], 1)
    batches = [
        (own, {"all": labels["all"], "some": tcr.labels(labels["some"], ignore=-100)})
        for own, labels in in_batches(rows, {"all": classes, "some": partly})
    ]
    (found,) = tcr.models.trace(MODEL, batches, SITES).values()
    folds = np.broadcast_to(assign_folds(np.arange(COUNT), 5)[:, None], classes.shape)
    for score, labels in zip(found.scores, (classes, partly), strict=True):
        x, y, fold = rows[labels >= 0], np.eye(3)[labels[labels >= 0]], folds[labels >= 0]
        probes = [LinearRegression().fit(x[fold != i], y[fold != i]) for i in range(5)]
        error = sum(((y - p.predict(x))[fold == i] ** 2).sum() for i, p in enumerate(probes))
        assert_allclose(score, 1 - error / y.var(0).sum() / len(y), atol=3e-4)
    both = {"all": classes, "some": tcr.labels(partly, ignore=-100)}
    described = tcr.describe(rows, both, held_out=True)
    assert_allclose(found.interactions, described.interactions, atol=0.02)
    assert 0.3 < found.interactions[0, 1] < 0.9

    edited = tcr.models.scrub(MODEL, batches, SITES)[SITES[0]](rows)
    assert max(correlation(edited, own, own >= 0) for own in (classes, partly)) < 1e-5


def test_a_label_that_only_names_documents_scores_nothing():
    rows, random = states()
    documents = np.arange(COUNT) // 20
    rows += 3 * random.normal(size=(12, 1, WIDTH)).astype(np.float32)[documents]
    labels = documents % 3
    by_sequence = tcr.models.trace(MODEL, in_batches(rows, labels), SITES)
    by_document = tcr.models.trace(MODEL, in_batches(rows, labels, documents), SITES)
    assert by_sequence.scores > 0.7 and by_document.scores < 0.01
    assert (by_document.born, by_document.documents) == ({"concept": None}, 12)
    assert "cannot be read linearly" in str(by_document)
    with pytest.raises(ValueError, match="at least 5 documents, but there are 3"):
        tcr.models.trace(MODEL, in_batches(rows, labels, labels), SITES)


@pytest.mark.parametrize(("classes", "folds"), [(5, 5), (2, 2)])
def test_labels_that_cycle_with_the_folds_score_as_in_any_order(classes, folds):
    rows, random = states()
    labels = np.arange(COUNT) % classes
    rows += 4 * np.eye(WIDTH, dtype=np.float32)[labels, None]
    cycling, shuffled = (
        tcr.models.trace(MODEL, in_batches(rows[order], labels[order]), SITES, folds=folds).scores
        for order in (np.arange(COUNT), random.permutation(COUNT))
    )
    assert shuffled > 0.7
    assert_allclose(cycling, shuffled, atol=0.02)


def test_a_massive_first_token_costs_the_others_nothing():
    rows, _ = states()
    labels = np.arange(COUNT) % 2
    rows[:, 1:, 5] += labels[:, None]
    rows[:, 1:, 9] -= labels[:, None]
    rows[:, 0, [5, 9, 12]] += 12000, 7200, -3600
    batches, each = in_batches(rows, labels), np.repeat(labels, LENGTH)
    expected = r_squared(rows.reshape(-1, WIDTH).astype(float), each)
    assert expected > 0.2
    found = tcr.models.trace(MODEL, batches, SITES, pooling="none", held_out=False).scores
    assert_allclose(found, expected, atol=1e-3)
    found = tcr.models.trace(MODEL, batches, SITES, pooling="none").scores
    assert_allclose(found, expected, atol=0.02)


def padded_texts():
    """Texts of any length, one of them empty, whose label shifts each token a little."""
    rows, random = states()
    labels, lengths = random.integers(0, 2, COUNT), random.integers(2, LENGTH + 1, COUNT)
    lengths[7] = 0
    mask = np.arange(LENGTH) < lengths[:, None]
    rows[..., 0] += labels[:, None]
    rows[~mask] = 100 * np.repeat(labels, LENGTH - lengths)[:, None]  # padding must not be read
    used = lengths > 0
    pooled = {
        "mean": (rows * mask[..., None]).sum(1)[used] / lengths[used, None],
        "cls": rows[used, 0],
        "last": rows[used, lengths[used] - 1],
    }
    return {"rows": rows, "attention_mask": mask}, labels, pooled, used


@pytest.mark.parametrize("framework", ["jax", pytest.param("torch", marks=pytest.mark.pytorch)])
def test_a_texts_label_is_scored_on_its_pooled_states(framework):
    inputs, labels, pooled, used = padded_texts()
    model, how = MODEL, {"sites": SITES, "call": lambda model, own: model(own["rows"])}
    if framework == "torch":
        import torch

        class Masked(torch.nn.Sequential):
            def forward(self, rows, attention_mask):
                return self[0](rows)

        model, how = Masked(torch.nn.PReLU(init=1.0)), {"sites": ["0"]}
    batches = in_batches(inputs, labels)
    for pooling, rows in pooled.items():
        found = tcr.models.trace(model, batches, pooling=pooling, held_out=False, **how)
        assert_allclose(found.scores, r_squared(rows, labels[used]), atol=1e-4)

    default, tokens = (tcr.models.trace(model, batches, pooling=p, **how) for p in (None, "none"))
    x, y, fold = pooled["mean"], labels[used], assign_folds(np.arange(COUNT), 5)[used]
    guess = cross_val_predict(LinearRegression(), x, y, cv=PredefinedSplit(fold))
    assert_allclose(default.scores, r2_score(y, guess), atol=0.02)
    assert default.scores > 2 * tokens.scores > 0.2
    assert "texts' means" in str(default) and "means" not in str(tokens)


def test_labels_of_tokens_are_not_pooled():
    rows, random = states()
    labels = {"text": np.arange(COUNT) % 2, "word": random.integers(0, 2, (COUNT, LENGTH))}
    assert tcr.models.trace(MODEL, in_batches(rows, labels), SITES).pooling == "none"
    for pooling, message in [("mean", "'word' has a label for each token"), ("max", "one of")]:
        with pytest.raises(ValueError, match=message):
            tcr.models.trace(MODEL, in_batches(rows, labels), SITES, pooling=pooling)
