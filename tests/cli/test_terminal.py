import os
import subprocess
import sys

import numpy as np
import platformdirs
import pytest

from tcrjax.cli import _cache
from tcrjax.cli._cache import keep_compiled
from tcrjax.cli._printing import print_table
from tcrjax.core import Grid
from tests.rows import correlated


def test_a_wide_table_is_cut_between_columns_and_never_within_a_cell(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    header, cells = [f"Heading {n}" for n in range(9)], [f"10{n}.0 ±12.3" for n in range(9)]
    print_table(Grid(["Method", *header], [["tcr-dis+obliviator", *cells]]))
    shown = capsys.readouterr().out
    assert all(cell in shown for cell in header + cells)
    assert shown.count("tcr-dis+obliviator") == 3


def test_the_compilation_cache_is_the_users_unless_jax_was_told_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "elsewhere")
    keep_compiled()
    assert os.environ.pop("JAX_COMPILATION_CACHE_DIR") == "elsewhere"
    keep_compiled()
    assert (tmp_path / "tcrjax/compiled").samefile(os.environ["JAX_COMPILATION_CACHE_DIR"])


def test_the_cache_loses_its_oldest_programs_past_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_folder", lambda: tmp_path)
    monkeypatch.setattr(_cache, "MOST_BYTES", 250)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    for age, name in enumerate(["b-cache", "d-cache", "a-cache", "c-cache", "notes"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1000 - age,) * 2)
    keep_compiled()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b-cache", "d-cache", "notes"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place is set by XDG_CACHE_HOME")
def test_a_cut_entry_of_the_cache_is_replaced_in_silence(tmp_path):
    np.savez(tmp_path / "rows.npz", **correlated()._asdict())
    environment = {k: v for k, v in os.environ.items() if "JAX_" not in k}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    line = [sys.executable, "-m", "tcrjax", "describe", tmp_path / "rows.npz", "--score", "bce"]

    def run():
        words = [*line, "--concepts", "concept", "--json"]
        done = subprocess.run(words, env=environment, capture_output=True, check=True)
        return done.stdout, done.stderr

    first = run()
    entry = max(tmp_path.glob("tcrjax/compiled/*"), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:100])
    assert run() == first
    assert entry.stat().st_size > 1000
