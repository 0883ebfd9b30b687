"""A learner's state between epochs, kept by Orbax, which is imported only when needed."""

from pathlib import Path
from typing import Any

import jax

from tcrjax.transfer import Learner


def save_checkpoint(folder: Path, epochs_done: int, learner: Learner) -> None:
    """The earlier checkpoint is deleted only once this one is whole."""
    import orbax.checkpoint as ocp

    with _manager(folder) as manager:
        manager.save(epochs_done, args=ocp.args.StandardSave(_by_name(learner)))


def restore_checkpoint(folder: Path, fresh: Learner) -> tuple[int, Learner]:
    """The epochs done and the learner after them; 0 and `fresh` if there is no checkpoint."""
    if not folder.exists():
        return 0, fresh
    import orbax.checkpoint as ocp

    wanted = _by_name(fresh)
    with _manager(folder) as manager:
        epochs_done = manager.latest_step()
        if epochs_done is None:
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


def _by_name(learner: Learner) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf
        for path, leaf in jax.tree.leaves_with_path(learner)
    }
