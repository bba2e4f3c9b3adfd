"""compose.yaml as docker-compose reads it, and its services as processes on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def services_of(*overrides, **variables):
    files = [part for name in ("compose.yaml", *overrides) for part in ("--file", name)]
    command = ["docker-compose", *files, "config", "--format", "json"]
    variables["PATH"] = os.environ["PATH"]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def free_ports(*wanted):
    with ExitStack() as stack:
        sockets = {
            each: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for each in wanted
        }
        return {each: held.getsockname()[1] for each, held in sockets.items()}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


@contextmanager
def process(command, log, **options):
    with log.open("w") as file, subprocess.Popen(command, stderr=file, **options) as started:
        try:
            yield started
        finally:
            started.terminate()


class Container:
    """Only its addresses differ: every host is loopback, and `ports` maps each port."""

    def __init__(self, service, ports, log):
        self.ports, self.log = ports, log
        [entrypoint] = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.M)
        self.command = [*json.loads(entrypoint), *map(self._local, service["command"])]
        form, *check = service["healthcheck"]["test"]
        assert form == "CMD"
        self.check = [*map(self._local, check)]
        self.environment = {
            name: self._local(value) for name, value in service["environment"].items()
        }
        self.options = {
            "env": self.environment | {"PATH": str(BIN), "CUDA_VISIBLE_DEVICES": ""},
            "cwd": log.parent,
        }

    def running(self):
        return process(self.command, self.log, **self.options)

    def is_healthy(self):
        return not subprocess.run(self.check, capture_output=True, **self.options).returncode

    def _local(self, word):
        if address := re.fullmatch(r"(http://)?[a-z]+:(\d+)", word):
            return f"{address[1] or ''}127.0.0.1:{self.ports[int(address[2])]}"
        if word.isdigit():
            return str(self.ports[int(word)])
        return "127.0.0.1" if word == "0.0.0.0" else word
