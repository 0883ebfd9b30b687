"""Shorten the wait for JAX to compile. Only the command line does this, never the library."""

import contextlib
import os
from importlib.metadata import version

import platformdirs


def keep_compiled() -> None:
    """Keep programs between commands. Call it before JAX is imported, and reads these variables."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = platformdirs.user_cache_path("tcrjax") / "compiled"
    with contextlib.suppress(OSError):  # without a cache, commands are only slower
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)


def compile_quickly() -> None:
    """Use XLA's older CPU code generator. It takes a third less time, and products run as fast."""
    if version("jaxlib").startswith("0.10."):  # later releases have only the newer one
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"  # the user's win
