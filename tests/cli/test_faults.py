"""Ctrl-C, rival commands, and sizes past the limits."""

import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import typer

import tcrjax as tcr
from tcrjax import workflows
from tcrjax.cli import app
from tcrjax.core import threads
from tcrjax.data import _memory, require_memory
from tcrjax.workflows._claim import OUTPUTS
from tcrjax.workflows._output import read_finished, write_finished

DESCRIBE = "describe rows.npz --concepts concept"
# Commands that spend hours in native code, or that are interrupted where nothing can be raised.
STUCK = """
import hashlib, signal, threading, time, tcrjax.cli as cli

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

def work():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

@cli.app.command()
def stuck():
    threading.Thread(target=work).start()
    print("working", flush=True)
    work()

class Collected:
    def __del__(self):
        print("working", flush=True)
        time.sleep(60)

@cli.app.command()
def deaf():
    Collected()
    while True:
        time.sleep(0.01)

cli.main()
"""


@pytest.mark.parametrize("command", ["stuck", "deaf"])
def test_ctrl_c_ends_any_command_with_one_message(command):
    with subprocess.Popen(
        [sys.executable, "-c", STUCK, command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline() == b"working\n"
            process.send_signal(signal.SIGINT)
            _, said = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, said) == (130, b"Interrupted. Earlier output is whole.\n")


def test_ctrl_c_neither_waits_for_a_pool_nor_starts_its_queue():
    started, let_go = threading.Event(), threading.Event()
    with pytest.raises(KeyboardInterrupt), threads(1) as pool:
        running = pool.submit(lambda: (started.set(), let_go.wait(60)))
        queued = pool.submit(print)
        started.wait()
        raise KeyboardInterrupt
    assert running.running() and queued.cancelled()
    let_go.set()


@pytest.mark.parametrize(
    ("line", "out"), [(DESCRIBE, "new/out"), ("apply eraser rows.npz", "new/x.npy")]
)
def test_a_second_command_on_one_out_is_refused(run, line, out):
    with workflows.claim(Path(out).absolute(), line.split()[0]):
        for _ in range(2):  # a refusal must leave the lock in place
            refused = run(f"{line} --out {out}")
            assert refused.status == 2 and f"Another command is writing to {out}" in refused.err
        assert "Another" not in run("apply eraser rows.npz --out new/other.npy").err
    assert list(Path().iterdir()) == [Path("rows.npz")]


def test_a_killed_run_holds_no_lock(run):
    Path("out").mkdir()
    Path("out/.tcrjax.lock").touch()
    assert run(f"{DESCRIBE} --out out").status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "description.json",
        "report.html",
    ]


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        (["metrics.json"], {"check"}),
        (["metrics.json", "eraser.safetensors"], {"demo", "erase"}),
        (["results.json", "results.csv"], {"compare"}),
        (["notes.txt"], set(OUTPUTS)),
    ],
)
def test_a_folder_is_kept_for_the_command_that_wrote_it(tmp_path, files, allowed):
    for file in files:
        (tmp_path / file).touch()
    for command in allowed:
        with workflows.claim(tmp_path, command, overwrite=True):
            pass
    for command in OUTPUTS.keys() - allowed:
        refusal = pytest.raises(ValueError, match=f"output of `tcrjax {max(allowed)}`")
        with refusal, workflows.claim(tmp_path, command, overwrite=True):
            pass


def test_a_damaged_piece_of_a_resumed_run_is_done_again(tmp_path):
    path, piece = tmp_path / "run.json", {"leakage": 0.25, "counts": [[1, 2]], "wga": None}
    write_finished(path, piece | {"leakage": np.float32(0.25), "wga": float("nan")})
    assert read_finished(path) == piece
    path.write_text(path.read_text().replace("0.25", "0.05"))
    assert read_finished(path) is None
    path.write_text('{"leakage": 0.25}')
    assert read_finished(path) is None


WIDE, TWO = np.random.default_rng(0).random((40, 24_000), np.float32), np.arange(40) % 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: tcr.describe(WIDE, TWO, tcr.MSE(adjusted=True)),
        lambda: tcr.describe(WIDE, TWO, tcr.BCE()),
        lambda: tcr.moments(WIDE, TWO),
        lambda: tcr.erasers.leace(WIDE, TWO),
        lambda: tcr.erasers.rlace(WIDE, TWO, key=jax.random.key(0)),
        lambda: tcr.scorecard(WIDE, WIDE, TWO),
        lambda: tcr.fit("inlp", WIDE, TWO),
        lambda: tcr.audit.dimensions(WIDE, TWO, key=jax.random.key(0)),
    ],
)
def test_the_library_refuses_a_width_past_the_limit(call):
    with pytest.raises(ValueError, match="width 24,000, and the limit is 16,384"):
        call()


def test_commands_refuse_sizes_past_the_limits(run):
    np.savez("wide.npz", features=WIDE, concept=TWO)
    for line in ("describe --concepts", "erase --out out --concept", "audit --out out --concept"):
        assert "wide.npz: the features have width 24,000" in run(f"{line} concept wide.npz").err
    np.savez("many.npz", features=np.ones((100_000, 1)), concept=np.arange(100_000) // 4)
    refused = run("describe many.npz --concepts concept")
    assert refused.status == 2 and "over the limit of 10000" in refused.err
    with pytest.raises(ValueError, match="the limit is 10,000"):
        jax.eval_shape(lambda values: tcr.labels(values, num_classes=10_001), TWO)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "2000000000"}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "2000000000"}),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "2000000000"}),
    ],
)
def test_the_memory_check_sees_a_containers_limit(run, tmp_path, monkeypatch, own, files):
    monkeypatch.setattr(_memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_memory, "GROUPS", tmp_path)
    require_memory(2.1e9, "This")
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    require_memory(1.9e9, "This")
    np.savez("many.npz", features=np.ones((50_000, 1)), concept=np.arange(50_000) // 5)
    refused = run("describe many.npz --concepts concept").err
    assert re.search("10,000 classes.* 4.0 GB .* container or job is allowed 2.0 GB", refused)


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory.")]
)
def test_advice_names_only_flags_that_the_command_has(run, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(tcr.data, "read_table", fail)
    commands = typer.main.get_command(app).commands
    for line, wanted in [
        (DESCRIBE, []),
        ("erase rows.npz --concept concept --out out", ["--pca"]),
        ("sweep rows.npz --concept concept --out out", ["--chunk"]),
    ]:
        refused = run(line)
        assert refused.status == 2 and "out of memory" in refused.err and "fewer" in refused.err
        assert re.findall(r"--\w+", refused.err) == wanted
        assert set(wanted) <= {o for one in commands[line.split()[0]].params for o in one.opts}
