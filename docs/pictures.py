"""Draw the pictures of tcr.md, erasing.md and audit.md."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import Ridge

import tcrjax as tcr
from tcrjax.report._topology import diagram_figure

FOLDER, ROWS, KEY = Path(__file__).parent / "images", 1000, jax.random.key(0)
random = np.random.default_rng(0)


def diagrams() -> dict[str, Figure]:
    latents = random.normal(size=(ROWS, 4))
    features = latents + random.normal(size=(ROWS, 4)) * [0.3, 3, 0.9, 0.6]
    mixtures = [1, 0, 0, 0], [1, 1.1, 0, 0], [0.6, 0, 1, 0], [0, 0, 0.3, 1]
    names = "species", "background", "colour", "size"
    concepts = {name: latents @ mixture for name, mixture in zip(names, mixtures, strict=True)}
    before = tcr.describe(features, concepts)
    others = tcr.preserve("background", "colour", "species")
    targets = {
        "set_score(size, 0.4)": tcr.set_score("size", 0.4) + others,
        "erase(size)": tcr.erase("size") + others,
    }
    stages = {name: tcr.edit(features, concepts, to, key=KEY).after for name, to in targets.items()}
    return {"diagram": before.plot(), "edits": diagram_figure({"Before": before} | stages, "MSE")}


def given() -> Figure:
    task = random.integers(0, 2, 4 * ROWS)
    concept = np.where(random.random(len(task)) < 0.9, task, 1 - task)
    features = random.normal(size=(len(task), 4))
    features[:, :2] += np.c_[3 * task, 5 * concept]
    panels = {
        "Unedited: it leans on the concept": features,
        "LEACE: the task is lost too": tcr.erasers.leace(features, concept)(features),
        "LEACE given the task": tcr.erasers.leace(features, concept, given=task)(features),
    }
    figure = Figure(figsize=(9.5, 2.7), layout="constrained")
    groups = list(np.ndindex(2, 2))
    for axes, (title, rows) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        guess = Ridge().fit(rows, task).predict(rows)
        for place, (y, c) in enumerate(groups):
            own = guess[(task == y) & (concept == c)][:150]
            axes.scatter(own, place + random.uniform(-0.3, 0.3, len(own)), 7, f"C{y}", alpha=0.6)
        axes.axvline(0.5, color="grey", linewidth=1)
        axes.set(title=title, xlim=(-0.5, 1.5), xticks=[0, 1], ylim=(3.6, -0.6))
        axes.set_yticks(range(4), [f"task {y}, concept {c}" for y, c in groups])
    figure.supxlabel("A linear probe's prediction of the task", fontsize="medium")
    return figure


def shear() -> Figure:
    return tcr.audit.shear_sweep([0, 0.25, 0.5, 1, 2], jax.random.split(KEY, 8)).plot()


if __name__ == "__main__":
    for name, figure in (diagrams() | {"given": given(), "shear": shear()}).items():
        figure.savefig(FOLDER / f"{name}.png", dpi=100)
