"""NumPy runs the closed forms of concrete rows, and gives what the compiled program gives."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.concepts import padded_for, scored_sample
from tcrjax.core import _compile, as_array, compiled
from tcrjax.editing import Rowwise
from tests.rows import correlated, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
KINDS = three_classes(FEATURES)


@pytest.fixture
def compilations(caplog):
    @contextlib.contextmanager
    def counted():
        found = []
        caplog.clear()
        with jax.log_compiles():
            yield found
        found += [text for text in caplog.messages if text.startswith("Compiling")]

    return counted


def closed_forms(x, count=200):
    concept, pair = CONCEPT[:count], {"kind": KINDS[:count], "task": TASK[:count]}
    summary = tcr.moments(x, concept).merge(tcr.moments(x, concept))
    erasers = [
        tcr.erasers.leace(x, pair),
        tcr.erasers.leace(summary),
        tcr.erasers.leace(x, KINDS[:count], given=TASK[:count]),
        tcr.erasers.leace(x, concept, given=KINDS[:count] / 2, max_norm=1.2),
        tcr.erasers.splince(x, concept, task=TASK[:count]),
        tcr.erasers.sal(x, concept),
        tcr.erasers.pca(x, 2),
    ]
    described = [tcr.describe(x, pair, tcr.MSE(adjusted=True)), tcr.describe(summary)]
    return [
        *(eraser(x) for eraser in erasers),
        tcr.evaluation.linear_cka(x, erasers[0](x)),
        tcr.evaluation.retained(erasers[0](x), x, split=np.arange(count) % 3),
        *(part for one in described for part in (one.scores, one.saddles)),
    ]


@pytest.mark.parametrize("held", [np.asarray, jax.device_put])
def test_closed_forms_compile_nothing_for_any_number_of_rows(held, compilations):
    with compilations() as found:
        for count in (101, 102):
            results = closed_forms(held(FEATURES[:count]), count)
        tokens = held(FEATURES.reshape(25, 8, 4))
        tcr.erasers.leace(tokens, CONCEPT.reshape(25, 8))(tokens)
    assert found == []
    assert all(isinstance(one, jax.Array) and one.dtype == np.float32 for one in results)
    with compilations() as found:
        jax.jit(lambda x: x + 1)(FEATURES)
    assert len(found) == 1


def test_the_host_and_the_compiler_agree():
    for own, other in zip(closed_forms(FEATURES), jax.jit(closed_forms)(FEATURES), strict=True):
        assert_allclose(own, other, atol=2e-5)


KEY = jax.random.key(0)
ITERATIVE = {
    "bce": lambda x, c, t, s: tcr.describe(x, c, tcr.BCE()).scores,
    "given": lambda x, c, t, s: tcr.describe(x, c, given=t).scores,
    "evaluate": lambda x, c, t, s: tcr.evaluation.evaluate(x, c, task=t, split=s).leakage,
    "conditional": lambda x, c, t, s: tcr.evaluation.conditional_leakage(x, c, task=t, split=s),
    "guard": lambda x, c, t, s: tcr.erasers.tcr_guard(x, c, key=KEY, steps=5, batch_size=64)(x),
    "inlp": lambda x, c, t, s: tcr.erasers.inlp(x, c, task=t, key=KEY, rounds=2, by_class=True)(x),
    "kram": lambda x, c, t, s: tcr.erasers.kram(x, c, key=KEY, steps=5, batch_size=64)(x),
    "rlace": lambda x, c, t, s: tcr.erasers.rlace(x, c, key=KEY, steps=20).matrix,
    "leopard": lambda x, c, t, s: tcr.erasers.leopard(x, c, key=KEY, steps=5, batch_size=64)(x),
    "hsic": lambda x, c, t, s: 100 * tcr.describe(x, c, tcr.HSIC()).scores,
    "mmd": lambda x, c, t, s: tcr.describe(x, c, tcr.MMD(), given=t).scores,
    "rate": lambda x, c, t, s: tcr.describe(x, c, tcr.RateDistortion()).scores / 100,
    "covariance": lambda x, c, t, s: tcr.describe(x, c, tcr.Covariance()).scores,
    "edit": lambda x, c, t, s: tcr.edit(x, c, tcr.erase(0), key=KEY, steps=5, noise=0.1).history,
    "dis": lambda x, c, t, s: tcr.erasers.tcr_dis(x, c, task=t, key=KEY, steps=3)(x),
    "era": lambda x, c, t, s: tcr.erasers.tcr_era(x, c, task=t, key=KEY, steps=3).history,
    "bootstrap": lambda x, c, t, s: bands_of(tcr.bootstrap(x, c, key=KEY, resamples=9)),
    "discover": lambda x, c, t, s: tcr.transfer.discover(x, 2, key=KEY).atoms,
    "transfer": lambda x, c, t, s: taught(x, c),
}


def bands_of(bands):
    return bands.lower, bands.upper, bands.chance


def taught(features, concept):
    teacher = tcr.describe(FEATURES[:, 2:], CONCEPT.astype(float))
    return tcr.transfer.loss(tcr.transfer.init_bank(100, 4, 1), features, concept, teacher)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ITERATIVE)
def test_iterative_fits_share_a_program_and_padding_changes_no_answer(name, compilations):
    def fit(features):
        count = len(features)
        return ITERATIVE[name](features, CONCEPT[:count], TASK[:count], np.arange(count) % 3)

    fit(jax.device_put(FEATURES[:150]))
    with compilations() as found:
        result = fit(jax.device_put(FEATURES[:170]))
    assert found == []
    assert_allclose(result, jax.jit(fit)(FEATURES[:170]), atol=1e-3)  # which is not padded


@pytest.mark.slow
def test_obliviator_shares_its_programs_and_padding_changes_no_answer(compilations, monkeypatch):
    def fit(count):
        sizes = {"rounds": 1, "steps": 2, "batch_size": 64, "random_features": 32}
        return tcr.erasers.obliviator(FEATURES[:count], CONCEPT[:count], key=KEY, **sizes).history

    fit(150)
    with compilations() as found:
        result = fit(170)
    assert [text for text in found if "make_eraser" not in text] == []  # whose widths vary
    monkeypatch.setattr(tcr.erasers._obliviator, "closely_padded", lambda rows: rows)
    assert_allclose(result, fit(170), atol=1e-3)


def test_rows_are_not_padded_where_their_number_matters():
    class Unweighted(tcr.Score):
        def __call__(self, features, concept, weights):
            return concept.mean()

    def length(score, given=None, count=170):
        rows = np.ones((count, 2)), np.arange(count) % 2
        return len(padded_for(*scored_sample(*rows, None, score, given)[::-1]).weights)

    assert length(tcr.HSIC()) == 192
    assert length(tcr.HSIC(max_rows=180)) == length(Unweighted()) == 170
    # 21 classes are pooled below 1,050 rows.
    assert [length(tcr.MSE(), np.arange(n) % 21, n) for n in (1000, 1040)] == [1024, 1040]


def test_one_row_is_served_as_it_is_edited_among_others():
    eraser = tcr.erasers.leace(FEATURES, CONCEPT)
    expected = np.asarray(eraser(FEATURES))
    for index in (3, slice(3, 4)):
        served = eraser(FEATURES[index])
        assert isinstance(served, jax.Array) and served.shape == FEATURES[index].shape
        assert_allclose(served, expected[index], atol=1e-6)
        assert_allclose(jax.jit(lambda i=index: eraser(FEATURES[i]))(), served)
    with pytest.raises(ValueError, match="NaN or infinity in row 0"):
        eraser(FEATURES[0] * np.float32("nan"))
    with pytest.warns(UserWarning, match="times as far"):
        eraser(FEATURES[0] * 1000)


def test_any_other_transform_compiles_for_a_few_sizes(compilations):
    transform = Rowwise(lambda row: jnp.tanh(row[:2]), 4)
    rows = np.tile(FEATURES, (6, 1))
    with compilations() as found:
        for count in (1, 5, 31, 33, 200, 513, 1200):
            assert_allclose(transform(rows[:count]), np.tanh(rows[:count, :2]), atol=1e-6)
    assert len(found) == 3


def test_many_rows_are_edited_in_runs():
    eraser, rows = tcr.erasers.leace(FEATURES, CONCEPT), np.tile(FEATURES, (400, 1))
    assert_allclose(eraser(rows), np.tile(eraser(FEATURES), (400, 1)), atol=1e-6)


@pytest.mark.skipif(not _compile.MEMORY_MAPS.exists(), reason="only Linux has this limit")
def test_programs_are_forgotten_before_their_memory_maps_run_out(monkeypatch):
    cleared, double = [], compiled(lambda x: 2 * x)
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    monkeypatch.setattr(_compile, "MOST_MAPS", 10**9)
    double(np.ones(1))
    assert not cleared
    monkeypatch.setattr(_compile, "MOST_MAPS", 0)
    assert double(np.ones(2)).tolist() == double(np.ones(2)).tolist() == [2, 2]
    assert cleared == [True]


def test_a_tensor_on_a_card_is_taken_through_dlpack(monkeypatch):
    class OnCard:
        is_cuda, dtype = True, "torch.float32"
        __dlpack__, __dlpack_device__ = FEATURES.__dlpack__, FEATURES.__dlpack_device__
        detach = contiguous = cpu = lambda self: self
        numpy = FEATURES.copy

    assert isinstance(as_array(OnCard()), np.ndarray)  # for a JAX that cannot reach the card
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert isinstance(taken := as_array(OnCard()), jax.Array) and (taken == FEATURES).all()


def test_beside_an_accelerator_numpy_batches_share_their_programs(monkeypatch, compilations):
    def streamed():
        spans = slice(0, 90), slice(90, 200)
        first, second = (tcr.moments(FEATURES[own], CONCEPT[own]) for own in spans)
        eraser = tcr.erasers.leace(first.merge(second))
        return first, np.vstack([eraser(FEATURES[own]) for own in spans])

    expected = streamed()[1]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    summary, edited = streamed()
    assert isinstance(summary.covariance, jax.Array)
    assert_allclose(edited, expected, atol=1e-4)
    with compilations() as found:
        eraser = tcr.erasers.leace(tcr.moments(FEATURES[:77], CONCEPT[:77]))
        eraser(FEATURES[:77])
    assert found == []
