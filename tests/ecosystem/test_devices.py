"""Multi-device and multi-process tests. They use subprocesses, since JAX fixes both at startup."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import chex
import numpy as np
import pytest

from . import two_processes

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 2400  # Only a deadlock takes this long.


def start_process(*arguments, devices):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["PYTHONPATH"] = str(ROOT / "examples")
    return subprocess.Popen([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, env=environment)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_success(*children):
    try:
        assert [child.wait(TIMEOUT_SECONDS) for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()


def test_four_devices():
    wait_for_success(
        start_process("pytest", "-q", Path(__file__).with_name("on_four_devices.py"), devices=4)
    )


def test_sharded_example():
    """Its factorizations are large enough to deadlock CPU devices if each one batches them."""
    wait_for_success(start_process("sharded", "--short", devices=4))


def test_two_processes_match_single_process(tmp_path):
    port = find_free_port()
    module = "tests.ecosystem.two_processes"
    wait_for_success(*(start_process(module, port, rank, tmp_path, devices=2) for rank in (0, 1)))
    expected = two_processes.train_all(lambda tree: tree)[0]
    for rank in (0, 1):
        chex.assert_trees_all_close(dict(np.load(tmp_path / f"{rank}.npz")), expected, atol=2e-4)


def test_replay_buffer_on_four_devices():
    wait_for_success(start_process("tests.ecosystem.reservoir_on_meshes", devices=4))


def test_replay_buffer_in_two_processes():
    port = find_free_port()
    wait_for_success(
        *(
            start_process("tests.ecosystem.reservoir_on_meshes", port, rank, devices=2)
            for rank in (0, 1)
        )
    )


def test_protect_outputs_with_sharded_batches():
    wait_for_success(
        start_process("pytest", "-q", Path(__file__).with_name("outputs_on_meshes.py"), devices=4)
    )
