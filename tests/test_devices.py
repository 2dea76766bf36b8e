"""Many devices and many processes, which JAX must be told of before it starts."""

import contextlib
import socket
import subprocess
import sys

import pytest
from support import child_environment

pytestmark = pytest.mark.slow


def run(*commands, devices):
    """Run functions of on_devices.py side by side. They assert for themselves."""
    environment = child_environment() | {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
    }
    with contextlib.ExitStack() as stack:
        children = []
        for command in commands:
            script = f"import on_devices; on_devices.{command}"
            children.append(subprocess.Popen([sys.executable, "-c", script], env=environment))
            stack.enter_context(children[-1])
            stack.callback(children[-1].kill)
        assert [child.wait(900) for child in children] == [0] * len(commands)


def test_four_devices_give_what_one_does():
    run("four_devices()", devices=4)


@pytest.mark.skipif(sys.platform != "linux", reason="the collectives are Gloo's")
@pytest.mark.parametrize("case", ["dense_rows", "sparse_rows"])
def test_two_processes_with_their_own_rows_give_what_one_does(tmp_path, case):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run(*(f"{case}({k}, {port}, {str(tmp_path)!r})" for k in range(2)), devices=2)
