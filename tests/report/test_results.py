"""What results print and plot. The shapes are those of other tests, so little is compiled."""

import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import tcrjax as tcr
from tests.oracles import r_squared
from tests.rows import correlated

FEATURES, CONCEPT, TASK, SPLIT = correlated()
PAIR, KEY = {"concept": CONCEPT, "task": TASK}, jax.random.key(0)


def test_a_tcr_prints_its_scores_and_plots_its_diagram():
    described = tcr.describe(FEATURES, {"$\\x$": CONCEPT, "task": TASK})
    assert f"{r_squared(FEATURES, TASK):.4f}" in str(described)
    points = [line.get_xydata()[0] for line in described.plot().axes[1].lines[1:]]
    np.testing.assert_array_equal(points, described.diagram)


def test_an_evaluation_prints_its_figures_and_plots_its_groups():
    result = tcr.evaluation.evaluate(FEATURES, CONCEPT, task=TASK, split=SPLIT)
    assert str(result).splitlines()[2].split()[-1] == f"{result.wga:.1%}"
    widths = [bar.get_width() for bar in result.plot().axes[0].patches]
    np.testing.assert_allclose(widths, 100 * result.test.group_accuracy.ravel(), 1e-6)


RESULTS = {
    "Score after": lambda: tcr.edit(FEATURES, CONCEPT, tcr.erase(0), key=KEY, steps=50),
    "Chance": lambda: tcr.bootstrap(FEATURES, PAIR, key=KEY),
    "steps=20": lambda: tcr.erasers.tcr_dis(FEATURES, CONCEPT, task=TASK, key=KEY, steps=20),
    "inside": lambda: tcr.audit.fresh_attacker(tcr.erasers.leace, FEATURES, CONCEPT, key=KEY),
    "is equivariant": lambda: tcr.audit.equivariance(tcr.erasers.leace, FEATURES, CONCEPT, key=KEY),
    "Mean count": lambda: tcr.audit.shear_sweep([0, 1], jax.random.split(KEY, 2)),
    "euclidean metric": lambda: tcr.audit.erasure_count(FEATURES, CONCEPT, "covariance", key=KEY),
}


@pytest.fixture
def in_a_notebook(monkeypatch, capsys):
    """The text and images of a cell. CI runs `notebooks/` in a real kernel."""

    def show(result):
        images = []
        display = SimpleNamespace(display_png=lambda image, raw: images.append(image))
        monkeypatch.setitem(sys.modules, "IPython.display", display)
        result._ipython_display_()
        return capsys.readouterr().out, images

    return show


@pytest.mark.parametrize("phrase", RESULTS)
def test_a_notebook_shows_text_and_a_plot(phrase, in_a_notebook):
    text, (image,) = in_a_notebook(RESULTS[phrase]())
    assert phrase in text and image.startswith(b"\x89PNG")


def test_what_has_no_plot_still_prints(in_a_notebook):
    closed_form = tcr.erasers.leace(FEATURES, CONCEPT)
    broken = jax.jit(tcr.describe)(FEATURES * np.nan, CONCEPT == 1)
    stacked = jax.tree.map(lambda leaf: leaf[None], broken)
    for result, phrase in [(closed_form, "width 4"), (broken, "NON_FINITE"), (stacked, "f32[1,1]")]:
        text, images = in_a_notebook(result)
        assert phrase in text and not images
        with pytest.raises(ValueError, match="plot"):
            result.plot()
    traced = []
    jax.eval_shape(lambda result: traced.append(repr(result)), broken)
    assert "f32[1]" in traced[0]
