"""Whatever stops a write, the earlier output is whole."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tcrjax.core import Private, staging, write_files


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("private", [False, True])
def test_weights_can_be_read_as_any_new_file_unless_private(tmp_path, private):
    (tmp_path / "usual").touch()
    with staging(tmp_path, "out", private) as new:
        safetensors.numpy.save_file({"weight": np.ones(1)}, new / "weights")
    usual, found = ((tmp_path / name).stat().st_mode & 0o777 for name in ("usual", "weights"))
    assert found == (0o600 if private else usual)


@pytest.mark.parametrize(("links", "moves"), [(on, n) for on in (0, 1) for n in range(5 - on)])
@pytest.mark.parametrize("after", [False, True])
def test_an_interrupt_at_any_move_leaves_the_earlier_output(
    tmp_path, monkeypatch, links, moves, after
):
    def write(folder, text, names):
        (folder / "model").mkdir()
        for name in names:
            (folder / name).write_text(text)

    write(tmp_path, "old", ["model/weights", "model/stale", "report", "unrelated"])
    before, count, replace = contents(tmp_path), iter(range(99)), Path.replace

    def interrupted(path, target):
        stop = next(count) == moves
        if after or not stop:
            replace(path, target)
        if stop:
            raise KeyboardInterrupt

    def unsupported(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "replace", interrupted)
    if not links:
        monkeypatch.setattr(Path, "hardlink_to", unsupported)
    with pytest.raises(KeyboardInterrupt), staging(tmp_path, "out") as new:
        write(new, "new", ["model/weights", "report", "card"])
    assert contents(tmp_path) == before
    with staging(tmp_path, "out") as new:
        write(new, "new", ["model/weights", "report", "card"])
    found = {path.name: text for path, text in contents(tmp_path).items() if text}
    assert found == dict.fromkeys(["weights", "report", "card"], b"new") | {"unrelated": b"old"}


def test_a_file_is_never_absent_so_a_kill_cannot_lose_it(tmp_path, monkeypatch):
    paths, replace = [tmp_path / "a", tmp_path / "b"], Path.replace
    write_files(dict.fromkeys(paths, b"old"))

    def watched(path, target):
        replace(path, target)
        assert all(own.read_bytes() in (b"old", b"new") for own in paths)

    monkeypatch.setattr(Path, "replace", watched)
    write_files({paths[0]: b"new", paths[1]: Private(b"new")})
    assert paths[1].stat().st_mode & 0o777 == 0o600


def test_a_file_never_replaces_a_folder(tmp_path):
    write_files({tmp_path / "a": b"old"})
    write_files({tmp_path / "b/kept": b"old"})
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="b is a folder"):
        write_files({tmp_path / "a": b"new", tmp_path / "b": b"new"})
    assert contents(tmp_path) == before
