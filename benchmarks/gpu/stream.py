"""Runs both services as processes: times the part of a step outside the models."""

import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

import verifier_svc.api.http.routes  # noqa: F401 - fails here, and not in a child, if it cannot load
from benchmarks.gpu.figures import ROUNDS, Figure, ratios
from drafter_svc.settings import DrafterSettings
from draftwire import Client, Request, Usage
from draftwire.backends.cuda.executor import CudaExecutor
from draftwire.models.causal import CausalModel
from draftwire.settings import ModelSettings
from draftwire_cli.process import Settings, run_service
from tests.support import host_gpu as host
from verifier_svc.settings import VerifierSettings

SPAWN = multiprocessing.get_context("spawn")  # a fork cannot use CUDA


def measure(
    target: ModelSettings, drafter: DrafterSettings, requests: list[Request], *, on_host: bool
) -> list[Figure]:
    in_models = SPAWN.Value("d", 0.0)
    outside, lengths, rates = [], [], {False: list[float](), True: list[float]()}
    with ExitStack() as stack:
        # Every round asks the same prompts, so both services do without the prefix cache.
        target, draft = (replace(each, prefix_cache=False) for each in (target, drafter.model))
        verifier = VerifierSettings(target, port=0, draft_port=0, http_port=0, draft_timeout=600)
        ports = stack.enter_context(_service(verifier, in_models, on_host))
        drafter = replace(drafter, model=draft, verifiers=(ports["--draft-port"],))
        stack.enter_context(_service(drafter, in_models, on_host))
        client = stack.enter_context(Client(ports["--port"]))
        client.generate(replace(requests[0], max_tokens=4))
        for _ in range(ROUNDS):
            for plain in (False, True):
                in_models.value, start = 0.0, time.perf_counter()
                answers = [client.generate(replace(each, plain=plain)) for each in requests]
                seconds = time.perf_counter() - start
                usage = sum((each.usage for each in answers), Usage())
                rates[plain].append(usage.completion_tokens / seconds)
                if not plain:
                    if usage.acceptance_length is None:
                        raise RuntimeError("no step had a draft")
                    outside.append(1e6 * (seconds - in_models.value) / usage.steps)
                    lengths.append(usage.acceptance_length)
    return [
        Figure("a step outside the two models", outside, "us", below=1000),
        Figure("acceptance length", lengths, "tokens"),
        Figure("drafted answers, prefill included", rates[False], "tokens/s"),
        Figure("  over plain answers", ratios(rates[False], rates[True]), "x"),
    ]


@contextmanager
def _service(settings: Settings, in_models: Any, on_host: bool) -> Iterator[dict[str, str]]:
    """Gives the service's addresses once it is ready."""
    reports, theirs = SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=_serve, args=(settings, in_models, on_host, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        addresses: dict[str, str] = {}
        while not isinstance(status := reports.recv(), Exception) and not status.ready:
            addresses |= status.addresses
        if isinstance(status, Exception):
            raise status
        yield addresses
    finally:
        process.terminate()
        process.join()


def _serve(settings: Settings, in_models: Any, on_host: bool, reports: Connection) -> None:
    if on_host:
        host.install()

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            start, result = time.perf_counter(), method(*arguments)
            if not on_host:
                torch.cuda.synchronize()
            with in_models.get_lock():
                in_models.value += time.perf_counter() - start
            return result

        return call

    # Packing the batch counts as outside the model.
    for owner, name in ((CudaExecutor, "launch"), (CausalModel, "logits")):
        setattr(owner, name, timed(getattr(owner, name)))
    os._exit(run_service(settings, log_level=logging.ERROR, report=reports.send, fail=reports.send))
