"""Draw the pictures of ideas.md."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import tcrjax as tcr
from tcrjax.report._topology import diagram_figure

FOLDER, ROWS, KEY = Path(__file__).parent / "images", 1000, jax.random.key(0)
random = np.random.default_rng(0)


def diagrams() -> dict[str, Figure]:
    latents = random.normal(size=(ROWS, 4))
    features = latents + random.normal(size=(ROWS, 4)) * [0.3, 3, 0.9, 0.6]
    mixtures = [1, 0, 0, 0], [1, 0.8, 0, 0], [0.6, 0, 1, 0], [0, 0, 0.3, 1]
    names = "species", "background", "colour", "size"
    concepts = {name: latents @ mixture for name, mixture in zip(names, mixtures, strict=True)}
    before = tcr.describe(features, concepts)
    targets = {
        "disentangle(colour, species)": tcr.disentangle("colour", "species")
        + tcr.preserve("colour", "size"),
        "erase(size)": tcr.erase("size") + tcr.preserve("background", "colour", "species"),
    }
    stages = {name: tcr.edit(features, concepts, to, key=KEY).after for name, to in targets.items()}
    return {"diagram": before.plot(), "edits": diagram_figure({"Before": before} | stages, "MSE")}


def given() -> Figure:
    task = random.integers(0, 2, ROWS)
    concept = np.where(random.random(ROWS) < 0.9, task, 1 - task)
    features = random.normal(size=(ROWS, 4)) + 5 * np.c_[task, concept, np.zeros((ROWS, 2))]
    panels = {
        "Before": features,
        "LEACE": tcr.erasers.leace(features, concept)(features),
        "LEACE given the task": tcr.erasers.leace(features, concept, given=task, pooled=True)(
            features
        ),
    }
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    row = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (title, rows) in zip(row, panels.items(), strict=True):
        for y, c in np.ndindex(2, 2):
            own = np.asarray(rows)[(task == y) & (concept == c)][:120]
            style = {"color": f"C{c}", "marker": "ox"[y], "s": 14, "alpha": 0.7}
            axes.scatter(*own[:, :2].T, label=f"task {y}, concept {c}", **style)
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def shear() -> Figure:
    return tcr.audit.shear_sweep([0, 0.25, 0.5, 1, 2], jax.random.split(KEY, 8)).plot()


if __name__ == "__main__":
    for name, figure in (diagrams() | {"given": given(), "shear": shear()}).items():
        figure.savefig(FOLDER / f"{name}.png", dpi=100)
