"""What every eraser in the catalogue promises, wherever it is used."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tcrjax.cli import main
from tcrjax.erasers import CATALOGUE, plan_of
from tcrjax.sklearn import ConceptEraser
from tests.erasers.methods import CONCEPT, FEATURES, KEY, TASK, matrix_of
from tests.rows import correlated

SPLIT = correlated().split
# Any method that has one of these options gets it, to be quick and to differ from its defaults.
QUICK = {"steps": 20, "rounds": 2, "random_features": 64, "version": "published", "max_keep": 3}


@pytest.fixture(autouse=True)
def one_secret(monkeypatch):
    """So that two fits of a noisy eraser can be compared."""
    monkeypatch.setattr("secrets.token_bytes", bytes)


def each(test=lambda method: True):
    return pytest.mark.parametrize("name", [own.name for own in CATALOGUE.values() if test(own)])


def quick(name):
    # A method that checks itself at long intervals stops early by itself.
    return CATALOGUE[name].own_options(QUICK) if "tolerance" not in CATALOGUE[name].defaults else {}


def fit(name, features=FEATURES, concept=CONCEPT, **options):
    return CATALOGUE[name].fit(
        features, concept, **{"task": TASK, "key": KEY} | quick(name) | options
    )


def edited(eraser, features=FEATURES):
    return eraser(features, CONCEPT if eraser.needs_label else None)


@each()
def test_it_is_what_it_declares(name):
    method, eraser = CATALOGUE[name], fit(name)
    assert (next(iter(eraser.options)), eraser.status) == (name, tcr.Status.OK)
    assert (hasattr(eraser, "matrix"), eraser.conditional) == (method.linear, method.conditional)
    assert eraser.needs_label == method.needs_label
    assert (eraser.probe_scores is not None) == method.probed
    assert method.fit.__name__ in tcr.erasers.__all__
    for needed, lacking, message in [
        (method.needs_key, {"key": None}, "is random"),
        (method.needs_task, {"task": None}, "needs the task"),
        (method.needs_classes, {"concept": FEATURES[:, 0]}, "needs classes"),
    ]:
        if needed:
            with pytest.raises(ValueError, match=message):
                fit(name, **lacking)
    if not method.needs_key:
        assert_array_equal(edited(fit(name, key=None)), edited(eraser))


def holds_a_row(value):
    """Whether any vector of a pytree is one of the rows, as it is or centred."""
    arrays = [np.atleast_2d(leaf) for leaf in jax.tree.leaves(value)]
    vectors = [own for array in arrays for own in (*array, *array.T) if own.shape == (4,)]
    rows = np.concatenate([FEATURES, FEATURES - FEATURES.mean(axis=0)])
    return any(np.abs(rows - vector).max(axis=1).min() < 1e-3 for vector in vectors)


@each()
def test_it_saves_loads_and_refits_itself(name, tmp_path):
    eraser = fit(name)
    assert not holds_a_row(eraser) and holds_a_row((eraser, FEATURES[7]))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(eraser))
    tcr.save(tmp_path / "eraser.safetensors", eraser)
    loaded = tcr.load(tmp_path / "eraser.safetensors")
    assert_array_equal(edited(loaded), edited(eraser))
    assert quick(name).keys() <= loaded.options[name].keys()
    again = loaded.refit(FEATURES, CONCEPT, task=TASK, key=KEY)
    assert_array_equal(edited(again), edited(eraser))


@each()
def test_a_weight_of_zero_masks_even_nan(name):
    weights = (np.arange(200) % 5 != 0).astype(np.float32)
    spoiled = np.where(weights[:, None] == 0, np.float32("nan"), FEATURES)
    flipped = np.where(weights == 0, 1 - CONCEPT, CONCEPT)
    masked = fit(name, spoiled, flipped, weights=weights)
    assert masked.status == tcr.Status.OK
    assert_array_equal(edited(masked), edited(fit(name, weights=weights)))
    assert not np.array_equal(edited(masked), edited(fit(name)))


@each()
def test_token_axes_are_rows(name):
    labels = {"concept": CONCEPT.reshape(50, 4), "task": TASK.reshape(50, 4)}
    assert_array_equal(edited(fit(name, FEATURES.reshape(50, 4, 4), **labels)), edited(fit(name)))


@each()
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_scale_and_offset_need_no_tuning(name, scale):
    # On this grid the moved features are exact, so the fits may differ only by rounding.
    features = np.round(FEATURES * 64) / 64
    plain, other = fit(name, features), fit(name, scale * (features + 1024))
    if CATALOGUE[name].linear:
        assert_allclose(other.matrix, matrix_of(plain).T, atol=1e-3)
    elif plain.history is None:
        moved = edited(other, scale * (features + 1024)) / scale - 1024
        assert_allclose(moved, edited(plain, features), atol=2e-3)
    else:
        assert_allclose(other.history[:5], plain.history[:5], rtol=0.02, atol=1e-3)


@each(lambda method: not method.precedes)
@pytest.mark.slow
def test_it_follows_a_network(name):
    then = functools.partial(CATALOGUE[name].fit, **quick(name))
    eraser = fit("tcr-dis", then=then)
    assert (list(eraser.options), eraser.status) == (["tcr-dis", name], tcr.Status.OK)
    again = eraser.refit(FEATURES, CONCEPT, task=TASK, key=KEY)
    assert_array_equal(edited(again), edited(eraser))
    if CATALOGUE[name].rounds:
        shorter = tcr.erasers.first_rounds(eraser, 1)
        assert shorter.settings[f"{name}.rounds"] == 1
        assert not np.array_equal(edited(shorter), edited(eraser))


@each(lambda method: method.traceable)
@pytest.mark.slow
def test_jit_and_vmap_over_keys_and_data_isolate_nan(name):
    spoiled = FEATURES.copy()
    spoiled[7, 2] = np.nan
    keys = jax.random.split(KEY, 3)
    secret = {"secret": np.zeros(4, np.uint32)} if "secret" in CATALOGUE[name].defaults else {}
    batched = jax.jit(jax.vmap(lambda features, key: fit(name, features, key=key, **secret)))
    erasers = batched(np.stack([FEATURES, FEATURES, spoiled]), keys)
    assert erasers.status.tolist() == [0, 0, tcr.Status.NON_FINITE]
    second = jax.tree.map(lambda leaf: np.asarray(leaf)[1], erasers)
    alone = fit(name, key=keys[1])
    if CATALOGUE[name].linear or alone.history is None:
        assert_allclose(edited(second), edited(alone), atol=0.01)
    else:  # long training amplifies rounding
        assert_allclose(second.history[:5], alone.history[:5], rtol=1e-3)


@each(lambda method: "learning_rate" in method.defaults)
def test_a_new_learning_rate_does_not_recompile(name, caplog):
    usual = fit(name)
    with jax.log_compiles():
        other = fit(name, learning_rate=2e-3)
    # Obliviator's widths follow the data, and only gathering its stages depends on them.
    compilations = [text for text in caplog.messages if text.startswith("Compiling")]
    assert [text for text in compilations if "make_eraser" not in text] == []
    assert not np.array_equal(other.history, usual.history)


@each(lambda method: not method.needs_label)
def test_it_is_a_scikit_learn_step(name):
    step = ConceptEraser(name, quick(name)).fit(FEATURES, TASK, concept=CONCEPT)
    assert step.eraser_.options == fit(name).options
    assert_array_equal(step.transform(FEATURES), step.eraser_(FEATURES))


@each(lambda method: method.name != "align")  # whose `fit` chooses among several edits
@pytest.mark.slow
def test_the_commands_agree_with_fit(name, tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), "rows.npz", "--concept", "concept", "--task", "task", "--json"])
        printed = capsys.readouterr()
        assert stop.value.code == 0, printed.err
        return json.loads(printed.out)

    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", features=FEATURES, concept=CONCEPT, task=TASK, split=SPLIT)
    grid, fallback = CATALOGUE[name].candidates(4, 1, quick(name))
    options = (fallback or grid)[0] if CATALOGUE[name].precedes else grid[0]
    flags = "".join(f" --set {option}={value}" for option, value in options.items())
    found = tcr.fit(name, FEATURES, CONCEPT, task=TASK, split=SPLIT, options=options)

    erased = run(f"erase --method {name} --out erased{flags}")
    assert_array_equal(edited(tcr.load("erased")), edited(found.eraser))
    assert erased["strongest_leakage"] == found.scorecard.leakage
    assert erased["needs_label"] == CATALOGUE[name].needs_label
    assert (erased["method"], erased["given"] == "task") == (
        plan_of(name).name,
        CATALOGUE[name].conditional,
    )
    if erased["needs_label"]:
        return
    compared = run(f"compare --methods {name}{flags}")["table"][1]
    assert (compared["failed"], compared["wga"]) == (0, erased["after"]["wga"])
    audited = run("audit --eraser erased --procedure covariance --maps 1")
    assert audited["verdicts"] == erased["verdicts"] and audited["equivariance"]
    assert ("goes beyond the task" in " ".join(audited["warnings"])) == CATALOGUE[name].conditional
    assert Path("tcrjax-audit/report.html").exists()


def test_what_no_options_describe_is_not_refitted_with_others():
    leace = tcr.erasers.leace(FEATURES, CONCEPT)
    for eraser in (
        leace.followed_by(leace),
        tcr.erasers.pca(FEATURES, 4).followed_by(leace),
        fit("tcr-dis", score=tcr.BCE()),
    ):
        with pytest.raises(ValueError, match="No options describe"):
            eraser.refit(FEATURES, CONCEPT, task=TASK, key=KEY)
    assert (
        fit("tcr-dis", then=None).refit(FEATURES, CONCEPT, task=TASK, key=KEY).method == "tcr-dis"
    )


def test_first_rounds_refuses_what_it_cannot_cut():
    with pytest.raises(ValueError, match="ends in `inlp` or `obliviator`"):
        tcr.erasers.first_rounds(fit("splince"), 1)
    with pytest.raises(ValueError, match="has only 2"):
        tcr.erasers.first_rounds(fit("inlp"), 3)
