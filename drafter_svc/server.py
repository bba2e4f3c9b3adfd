"""Starts the drafter: its health port, its method, and then its connections to the verifiers."""

import asyncio
import logging
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from drafter_svc.connections.connection import VerifierConnection
from drafter_svc.connections.verifiers import Verifiers
from drafter_svc.engine.engine import Engine
from drafter_svc.methods.loading import load_best, load_drafter
from drafter_svc.settings import DrafterSettings, Method
from draftwire.protocol.speculation import Hello
from draftwire.sampling.grammar.compiler import GrammarCompiler
from draftwire.serving.listener import Listener
from draftwire.serving.model_thread import ModelThread
from draftwire.serving.service import Report, Status, first_to_end

if TYPE_CHECKING:
    from draftwire.telemetry.providers import Telemetry

log = logging.getLogger(__name__)


async def serve(
    settings: DrafterSettings, report: Report, random: np.random.Generator | None = None
) -> None:
    """Drafts until cancelled. `random` makes the draws for unseeded requests."""
    from draftwire.telemetry.providers import Telemetry  # slow to import, for a client

    listener, thread, loaded = Listener(), ModelThread(settings.model.step_timeout), asyncio.Event()
    async with AsyncExitStack() as stack:
        telemetry = await stack.enter_async_context(Telemetry("drafter"))
        await stack.enter_async_context(thread)
        own, tls = settings.ports, settings.tls
        ports = {"--port": listener.listening(own.host, own.port, "--port", tls)}
        if own.http_port is not None:
            from drafter_svc.http import application
            from draftwire.serving.http import serving

            app = application(loaded.is_set)
            ports["--http-port"] = serving(app, telemetry, own.host, own.http_port, tls)
        addresses = {name: await stack.enter_async_context(each) for name, each in ports.items()}
        report(Status("starting", addresses=addresses))
        log.info("loading %s; health is on %s", settings.name, " and ".join(addresses.values()))
        engine = await thread.load(partial(load_engine, settings, report, telemetry))
        await listener.set_serving()
        loaded.set()
        random = np.random.default_rng(random)
        dial = partial(
            VerifierConnection, settings=settings, engine=engine, thread=thread, random=random
        )
        await first_to_end(thread.run(engine.step), Verifiers(settings.verifiers, dial).run(report))


def load_engine(settings: DrafterSettings, report: Report, telemetry: "Telemetry") -> Engine:
    from drafter_svc.telemetry import TelemetryObserver

    def progress(text: str) -> None:
        report(Status(text))

    if settings.method == Method.AUTO:
        drafter, method, reason = load_best(settings, progress)
        log.info("%s", text := f"drafting with --method {method}: {reason}")
        report(Status(text, method=method))
    else:
        drafter = load_drafter(settings, progress)
    hello = Hello(
        drafter.tokenizer_fingerprint,
        drafter.max_context,
        settings.model.max_batch,
        settings.limits.nodes,
        features=drafter.features,
        fixed_budget=settings.limits.fixed_budget,
        hardware=drafter.hardware,
        modes=drafter.modes,
        cache_tokens=drafter.cache_tokens,
        kv=drafter.kv,
    )
    tokenizer = drafter.tokenizer
    compile_guide = None if tokenizer is None else GrammarCompiler(tokenizer, trusted=True).compile
    engine = Engine(drafter, hello, compile_guide)
    engine.observer = TelemetryObserver(telemetry, engine)
    return engine
