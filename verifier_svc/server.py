"""Starts the verifier: ports first, so that a busy one fails at once, and then the model."""

import asyncio
import logging
from collections.abc import Callable
from operator import attrgetter
from random import Random, SystemRandom
from typing import TYPE_CHECKING

from draftwire.service import Listener, ModelThread, Report, Status, Turn
from draftwire.v1.generation_pb2_grpc import add_GenerationServiceServicer_to_server
from draftwire.v1.speculation_pb2_grpc import add_SpeculationServiceServicer_to_server
from verifier_svc.settings import VerifierSettings
from verifier_svc.verifier import Verifier

if TYPE_CHECKING:
    from verifier_svc.engine import Engine

log = logging.getLogger(__name__)


async def serve(
    settings: VerifierSettings,
    report: Report,
    random: Random | None = None,
    turn_of: "Callable[[Engine], Turn]" = attrgetter("turn"),
) -> None:
    """Serves until cancelled. `random` gives unseeded requests their randomness.

    `turn_of` runs on the model thread once the target has loaded, and may add work to its turns.
    """
    # aiohttp and the OpenTelemetry SDK are slow to import, for a client.
    from draftwire.http import serving
    from draftwire.telemetry.providers import Telemetry
    from verifier_svc.grpc_fronts import GenerationFront, SpeculationFront
    from verifier_svc.http.front import HttpFront
    from verifier_svc.telemetry.calls import Calls
    from verifier_svc.telemetry.engine_metrics import EngineMetrics

    telemetry = Telemetry("verifier")
    calls = Calls(telemetry, settings)
    loaded: asyncio.Future[Verifier] = asyncio.get_running_loop().create_future()
    clients = Listener("draftwire.v1.GenerationService")
    drafters = Listener("draftwire.v1.SpeculationService", max_message_bytes=64 << 20)
    add_GenerationServiceServicer_to_server(GenerationFront(loaded, calls), clients.server)
    add_SpeculationServiceServicer_to_server(SpeculationFront(loaded), drafters.server)
    thread = ModelThread()

    def load() -> tuple[Verifier, Turn]:
        # These import torch and transformers, which takes seconds.
        from draftwire.model.runner import ModelRunner
        from verifier_svc.engine import Engine

        target = ModelRunner(settings.model, lambda text: report(Status(text)))
        engine = Engine(target, settings, random or SystemRandom())
        engine.on_step = EngineMetrics(telemetry, engine).record
        return Verifier(engine, thread), turn_of(engine)

    app = HttpFront(loaded, calls).application()
    async with (
        telemetry,
        clients.listening(settings.host, settings.port, "--port") as address,
        drafters.listening(settings.host, settings.draft_port, "--draft-port") as draft_address,
        serving(app, telemetry, settings.host, settings.http_port) as http_address,
    ):
        addresses = {"--port": address, "--draft-port": draft_address, "--http-port": http_address}
        report(Status("starting", addresses=addresses))
        log.info("loading %s", settings.model.name)
        verifier, turn = await thread.load(load)
        loaded.set_result(verifier)
        await clients.set_serving()
        await drafters.set_serving()
        log.info("serving clients on %s and drafters on %s", address, draft_address)
        log.info("serving the OpenAI API on http://%s/v1", http_address)
        report(Status("ready", ready=True))
        await thread.run(turn)
