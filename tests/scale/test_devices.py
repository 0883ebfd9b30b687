"""JAX fixes its devices at start-up, so each of these runs a program of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run_together(module, devices, *argument_lists):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    how = {"env": environment, "cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE}
    line = [sys.executable, "-m", f"tests.scale.programs.{module}"]
    processes = [subprocess.Popen([*line, *own], text=True, **how) for own in argument_lists]
    try:
        for process in processes:
            _, errors = process.communicate(timeout=300)
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_four_devices_give_the_answer_of_one_without_gathering_rows():
    run_together("four_devices", 4, [])


@pytest.mark.slow
def test_two_processes_share_a_sweep_and_each_get_all_of_it():
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = str(vacant.getsockname()[1])
    run_together("one_of_two_processes", 2, [port, "0"], [port, "1"])
