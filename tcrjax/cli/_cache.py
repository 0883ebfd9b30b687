"""Keep what JAX compiles between commands. Only the command line does this, never the library."""

import contextlib
import os

import platformdirs


def keep_compiled() -> None:
    """Call it before JAX is imported, which is when these variables are read."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = platformdirs.user_cache_path("tcrjax") / "compiled"
    with contextlib.suppress(OSError):  # without a cache, commands are only slower
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
