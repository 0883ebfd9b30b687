"""Shorten the wait for JAX to compile. Only the command line does this, never the library."""

import contextlib
import os
import re
from importlib.metadata import version
from pathlib import Path

import platformdirs

MOST_BYTES = 2**29
UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def _folder() -> Path:
    return platformdirs.user_cache_path("tcrjax") / "compiled"


def keep_compiled() -> None:
    """Keep programs between commands. Call it before JAX is imported, and reads these variables."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = _folder()
    with contextlib.suppress(OSError):  # without a cache, commands are only slower
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            _prune(folder)


def _prune(folder: Path) -> None:
    """Delete the least recently used programs. JAX's own limit reads every entry at each write."""
    entries = sorted(((path.stat(), path) for path in folder.glob("*-cache")), key=_last_used)
    excess = sum(about.st_size for about, _ in entries) - MOST_BYTES
    for about, path in entries:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= about.st_size


def _last_used(entry: tuple[os.stat_result, Path]) -> float:
    return max(entry[0].st_atime, entry[0].st_mtime)


def repaired(warning: object) -> bool:
    """If JAX warns of a damaged entry in our folder, delete it: JAX would never replace it."""
    found = UNREADABLE.match(str(warning))
    if not found or os.environ.get("JAX_COMPILATION_CACHE_DIR") != str(_folder()):
        return False
    with contextlib.suppress(OSError):
        for path in _folder().glob(f"{found[1]}-*-cache"):  # it names only the function
            path.unlink(missing_ok=True)
    return True


def compile_quickly() -> None:
    """Use XLA's older CPU code generator. It takes a third less time, and products run as fast."""
    if version("jaxlib").startswith("0.10."):  # later releases have only the newer one
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"  # the user's win
