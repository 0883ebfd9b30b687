import os

import platformdirs

from tcrjax.cli._cache import keep_compiled
from tcrjax.cli._printing import print_table
from tcrjax.report import Grid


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
