"""One service of gpu-check, with a clock on the GPU's work, and with the script for its head."""

import logging
import os
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.acceptance_script import is_missed
from benchmarks.gpu.setup import Setup
from drafter_svc.methods import neural
from drafter_svc.methods.candidates import candidates_from
from drafter_svc.tree.sequence import Parent
from draftwire.backends.cuda import gpu as hardware
from draftwire.models.runner import ModelRunner
from draftwire.sampling.verification import Likeliest
from draftwire.telemetry import providers
from draftwire_cli.process import Settings, run_service
from tests.support import host_gpu as host


def serve(settings: Settings, setup: Setup, in_models: Any, reports: Connection) -> None:
    """Adds the seconds of the graphs, and of the target's LM head, to the shared `in_models`."""
    if setup.on_host:
        host.install()
    if not setup.pair:
        vars(neural)["candidates_from"] = _scripted
    vars(providers)["version"] = lambda _: "unknown"  # the project need not be installed
    _add_clocks(in_models)
    os._exit(
        run_service(settings, log_level=logging.WARNING, report=reports.send, fail=reports.send)
    )


def _scripted(likeliest: Likeliest, parents: list[Parent], *rest: Any, **options: Any) -> Any:
    """For the counting target. The second candidate is always wrong."""
    right = [
        each.tokens[-1] + 1 + len(path) + 2 * is_missed(len(each.tokens) + len(path))
        for each, path in parents
    ]
    likeliest.tokens[:, :2] = np.add.outer(right, (0, 1)) % parents[0][0].target.vocab_size
    likeliest.weights[:], likeliest.weights[:, :2] = 0, (0.8, 0.1)
    return candidates_from(likeliest, parents, *rest, **options)


def _add_clocks(in_models: Any) -> None:
    """They are events, read once they have passed, so that the host never waits for them."""
    running: deque[tuple[Any, Any]] = deque()

    def timed(gpu: hardware.Gpu, work: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            start, result = gpu.event(), work(*arguments)
            running.append((start, gpu.event()))
            while running and running[0][1].query():
                start, end = running.popleft()
                with in_models.get_lock():
                    in_models.value += start.elapsed_time(end) / 1000
            return result

        return call

    gpu_class: Any = hardware.Gpu
    runner_class: Any = ModelRunner
    capture, forward = gpu_class.capture, runner_class.forward

    def timed_forward(runner: Any, spans: Any) -> Any:
        """Only the target is run this way."""
        if "logits" not in vars(runner.model):
            runner.model.logits = timed(runner.backend.gpu, runner.model.logits)
        return forward(runner, spans)

    gpu_class.capture = lambda gpu, work: timed(gpu, capture(gpu, work))
    runner_class.forward = timed_forward
