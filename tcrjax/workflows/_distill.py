"""Run the distillation experiment in a folder, from which it can resume, and write its report."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import report
from tcrjax.core import Progress, quiet
from tcrjax.data import load, read_notes, save
from tcrjax.distill import Images, Network, OtherNetworkError, Store, load_torch, network, run

from ._output import digest, prepare_folder, write_outputs

FORMAT = 1


def distill(
    data: Images,
    preset: str,
    settings: Mapping[str, Any],
    methods: Sequence[str],
    seeds: Sequence[int],
    teacher_file: Path | None,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `results.json`, `concepts.png` and `report.html`, and return the results.

    Networks and checkpoints are kept in `out/runs`, and reused while what made them is the same.
    """
    found = run(
        *data[1:],
        preset=preset,
        settings=settings,
        methods=methods,
        seeds=seeds,
        teacher=teacher_file,
        store=Folder(out / "runs", data.origin),
        progress=progress,
    )
    _, crops, described = map(found.pop, ("networks", "top_crops", "teacher_tcr"))
    summary = report.plain({"format": FORMAT, "file": data.origin} | found)
    for student in summary["runs"] + summary["validation"]:
        student["file"] = Path(student["file"]).relative_to(out).as_posix()
    page = report.distill_page(summary, crops, described)
    files = {"concepts.png": report.top_crops_png(crops)}
    return write_outputs(out, "results.json", summary, page, files)


class Folder(Store):
    """Results as safetensors, and checkpoints by Orbax, which is imported only when needed."""

    digest, load = staticmethod(digest), staticmethod(load)

    def __init__(self, folder: Path, origin: str) -> None:
        self.folder, self.origin = folder, origin

    def open(self) -> None:
        prepare_folder(self.folder)

    def path(self, name: str, *causes: Any) -> Path:
        tag = digest(np.array(json.dumps([FORMAT, *causes], sort_keys=True)))[:12]
        return self.folder / f"{name}-{tag}.safetensors"

    def __contains__(self, path: Path) -> bool:
        return path.exists()

    def save(self, path: Path, value: Any, **notes: Any) -> None:
        save(path, value, notes=notes)
        shutil.rmtree(path.with_suffix(".checkpoints"), ignore_errors=True)

    def load_network(self, path: Path, architecture: str, num_classes: int) -> Network:
        like = network(architecture, num_classes, key=jax.random.key(0))
        if path.suffix != ".safetensors":
            try:
                return load_torch(path, like)
            except OtherNetworkError as error:
                raise ValueError(
                    f"{error.args[0]} It is no {architecture} for {num_classes} classes: name its "
                    "network with --set teacher=, or use --preset paper for a resnet32x4."
                ) from error
        notes = read_notes(path)
        saved = notes.get("network", architecture), notes.get("num_classes", num_classes)
        if saved != (architecture, num_classes):
            raise ValueError(
                f"{path} holds a {saved[0]} for {saved[1]} classes, but a {architecture} for "
                f"{num_classes} is needed. Name its network with --set teacher=, on its own data."
            )
        return load(path, like)

    def save_checkpoint(self, path: Path, epochs_done: int, state: Any) -> None:
        """The earlier checkpoint is deleted only once this one is whole."""
        import orbax.checkpoint as ocp

        with _manager(path.with_suffix(".checkpoints")) as manager:
            manager.save(epochs_done, args=ocp.args.StandardSave(_by_name(state)))

    def restore_checkpoint(self, path: Path, fresh: Any) -> tuple[int, Any]:
        folder, wanted = path.with_suffix(".checkpoints"), _by_name(fresh)
        if not folder.exists():
            return 0, fresh
        import orbax.checkpoint as ocp

        with _manager(folder) as manager:
            if (epochs_done := manager.latest_step()) is None:
                return 0, fresh
            try:
                found = manager.restore(epochs_done, args=ocp.args.StandardRestore(wanted))
            except Exception as error:  # Orbax's type depends on which of its files is damaged
                raise ValueError(
                    f"The checkpoint {folder} cannot be read. Delete it to start that run again."
                ) from error
        # Through the host, or the restored arrays' placement would compile the step a second time.
        leaves = jax.device_put(jax.device_get([found[name] for name in wanted]))
        return epochs_done, jax.tree.unflatten(jax.tree.structure(fresh), leaves)


def _manager(folder: Path) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    return ocp.CheckpointManager(folder.resolve(), options=options)


def _by_name(state: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
