"""`make check-image`: the real Dockerfile's two targets, built and run. It needs root."""

import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from draftwire import Client, Message, Request, Sampling
from tests.image.buildah import Buildah, ImageContainer
from tests.support.collector import collecting
from tests.support.compose import free_ports, services_of, wait_until
from tests.support.telemetry import roots

pytestmark = pytest.mark.timeout(3600)

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TORCH = "import torch; print(torch.version.cuda)"


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    for program in ("buildah", "mmdebstrap", "docker-compose"):
        assert shutil.which(program), f"{program} is missing: see docs/deployment.md"
    buildah = Buildah(folder := tmp_path_factory.mktemp("images"))
    buildah.make_bases()
    yield buildah
    shutil.rmtree(folder)


def build(buildah, target, *options):
    container = buildah.build(target, *options)
    whole, ours = (buildah.gigabytes(container, each) for each in ("", "opt/draftwire"))
    print(f"\nThe {target} image holds {whole:.2f} GB, of which {ours:.2f} GB is not its base.")
    assert buildah.run(container, "id", "--user", "--name") == "draftwire"
    return container


def test_the_cpu_image_gives_a_traced_answer_with_composes_commands(buildah, tmp_path):
    options = []
    if wheel := os.environ.get("TORCH_WHEEL"):
        wheel = Path(wheel).resolve(strict=True)
        options = f"--volume={wheel.parent}:/wheels:ro", f"--build-arg=TORCH=/wheels/{wheel.name}"
    image = build(buildah, "cpu", *options)
    assert buildah.run(image, "python", "-c", TORCH) == "None"

    services = services_of(DRAFTWIRE_MODEL=MODEL)
    with ExitStack() as stack:
        collector = stack.enter_context(collecting())
        ports = free_ports(50051, 50052, 8000, 8001)
        ports[4317] = int(collector.endpoint.rpartition(":")[2])
        # One container's files stand in for the volume that both share.
        verifier, drafter = containers = [
            ImageContainer(services[name], ports, tmp_path / name, buildah, image)
            for name in ("verifier", "drafter")
        ]
        assert not verifier.is_healthy()
        started = [stack.enter_context(each.running()) for each in containers]
        inside = []
        stack.callback(lambda: [each.kill() for each in inside if each.is_running()])
        for container, outside in zip(containers, started, strict=True):
            wait_until(container.is_healthy, seconds=900)
            inside.append(psutil.Process(outside.pid).children(recursive=True)[-1])
        assert {each.uids().effective for each in inside} == {1000}

        client = stack.enter_context(Client(f"127.0.0.1:{ports[50051]}"))
        wait_until(lambda: client.model_info().drafters)
        question = [Message("user", "Name the capital of France, and describe it.")]
        answer = client.generate(Request(question, max_tokens=64, sampling=Sampling(temperature=0)))
        assert "Paris" in answer.text
        assert answer.usage.accepted_tokens

        def services_in_steps():
            steps = [e for each in roots(collector.traces.requests) for e in each.named("step")]
            return {child.service for step in steps for child in step.children}

        wait_until(lambda: services_in_steps() == {"draftwire-verifier", "draftwire-drafter"})
        for each in inside:
            each.terminate()
        assert [each.wait(60) for each in started] == [0, 0]
    for line in (verifier.log.read_text() + drafter.log.read_text()).splitlines():
        assert json.loads(line)["level"] == "INFO"


def test_the_gpu_image_has_what_the_cuda_path_compiles_with(buildah):
    image = build(buildah, "gpu")
    assert buildah.run(image, "python", "-c", TORCH).startswith("13.")
    assert buildah.run(image, "draftwire", "--version")
    buildah.run(image, "python", "-c", COMPILES)


# Our CUDA C++ by NVRTC, and a C file with Python's headers, as Triton's launcher is.
COMPILES = """
import subprocess, sysconfig, torch, triton
from draftwire.backends.cuda import driver
assert driver.compile_kernels(driver.TEAMS, torch.bfloat16, (9, 0)).cubin
gcc = ["gcc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o/tmp/a.so", "-xc", "-"]
subprocess.run(gcc, input=b"#include <Python.h>", check=True)
"""
