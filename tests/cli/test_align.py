"""`erase --method align` and `apply`, on tables and on AnnData."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tests.erasers.sources import clustered

ROWS, SOURCE, CLUSTER = clustered()


def test_erase_reports_an_alignment_and_apply_reads_each_rows_class(run):
    pairs = np.arange(1500) // 2
    np.savez("texts.npz", features=ROWS, language=SOURCE, sentence=pairs, topic=CLUSTER)
    line = "erase texts.npz --concept language --task topic --pairs sentence --method align --out a"
    result = run(f"{line} --json")
    summary, found = result.json(), tcr.fit("align", ROWS, SOURCE, task=CLUSTER, pairs=pairs)
    assert (result.status, summary["verdicts"]) == (0, {"language": "aligned"})
    assert summary["mixing"]["language"] == found.scorecard.mixing["concept"]
    assert summary["recall"] == found.scorecard.recall and len(summary["headlines"]) == 5
    page = Path("a/report.html").read_text("utf-8")
    assert "density of each class" in page and "Recall of pairs" in page
    assert "removed" not in page.lower() and "scatter" not in summary["scorecard"]

    assert run("apply a texts.npz --out edited.npy").status == 0
    assert_allclose(np.load("edited.npy"), found.eraser(ROWS, SOURCE), atol=1e-5)
    np.savez("new.npz", features=ROWS[:2], language=["en", "fr"])
    refused = run("apply a new.npz --out new.npy")
    assert refused.status == 2 and "'fr' in 'language'" in refused.err
    assert not Path("new.npy").exists()


def test_a_poor_alignment_of_intersected_classes_is_no_failure(run):
    result = run("erase rows.npz --concept concept,task --intersect --method align --out a")
    assert result.status == 0 and "NOT MEASURABLE" in result.out
    assert run("apply a rows.npz --out edited.npy").status == 0
    assert np.load("edited.npy").std(axis=0).max() < 1.2  # against 1.8 with the classes' shifts


@pytest.fixture
def anndata(run):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"donor": pd.Categorical(SOURCE), "depth": ROWS[:, 0], "kind": CLUSTER})
    obs.index = [f"cell{row}" for row in range(1500)]
    obsm = {"X_pca": ROWS, "X_umap": ROWS[:, :2]}
    anndata.AnnData(ROWS**2, obs, obsm=obsm, uns={"lab": "x"}).write_h5ad("cells.h5ad")
    return anndata


@pytest.mark.slow
def test_an_alignment_of_anndata_comes_back_beside_all_that_it_held(run, anndata):
    assert "--features X_pca" in run("erase cells.h5ad --concept donor --method align --out a").err
    result = run("erase cells.h5ad --features X_pca --concept donor --method align --out a")
    assert "apply a cells.h5ad --out edited.h5ad" in result.out
    assert run("apply a cells.h5ad --out edited.h5ad").status == 0
    cells, edited = anndata.read_h5ad("cells.h5ad"), anndata.read_h5ad("edited.h5ad")
    eraser = tcr.fit("align", cells.obsm["X_pca"], cells.obs["donor"]).eraser
    assert_allclose(edited.obsm.pop("X_pca_aligned"), eraser(ROWS, SOURCE), atol=1e-5)
    assert edited.obs.equals(cells.obs) and {*edited.obsm} == {*cells.obsm} and edited.uns["lab"]
    assert_array_equal(edited.X, cells.X)
    assert "already has 'X_pca_aligned'" in run("apply a edited.h5ad --out again.h5ad").err


@pytest.mark.slow
def test_an_erasure_of_anndata_holds_only_the_edit_and_what_is_kept(run, anndata):
    tcr.save("leace.safetensors", eraser := tcr.erasers.leace(ROWS, SOURCE))
    line = "apply leace.safetensors cells.h5ad --features X_pca --keep kind --out edited.h5ad"
    assert run(line).status == 0
    edited = anndata.read_h5ad("edited.h5ad")
    assert (edited.X, [*edited.obs], [*edited.obsm]) == (None, ["kind"], ["X_pca"])
    assert_allclose(edited.obsm["X_pca"], eraser(ROWS), atol=1e-5)
    assert edited.obs_names[7] == "cell7"


@pytest.mark.slow
def test_anndata_that_cannot_be_used_is_refused(run, anndata):
    cells = anndata.read_h5ad("cells.h5ad")
    cells.obs.loc["cell3", "donor"] = np.nan
    cells.write_h5ad("gap.h5ad")
    anndata.AnnData(ROWS, cells.obs).write_h5ad("counts.h5ad")
    Path("cut.h5ad").write_bytes(Path("cells.h5ad").read_bytes()[:5000])
    for name, message in [("gap", "row 3"), ("counts", "nothing in `obsm`"), ("cut", "cut short")]:
        result = run(f"erase {name}.h5ad --features X_pca --concept donor --method align --out a")
        assert result.status == 2 and message in result.err
