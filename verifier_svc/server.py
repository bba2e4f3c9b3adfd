"""Starts the verifier, ports first so that a busy one fails at once, and stops it."""

import asyncio
import logging
from collections.abc import Callable
from operator import attrgetter
from random import Random, SystemRandom
from typing import TYPE_CHECKING

from draftwire.distributed.rank import Rank
from draftwire.models.memory import Neighbour
from draftwire.protocol.speculation import Hello
from draftwire.serving.model_thread import Mailbag, ModelThread, StepFunction
from draftwire.serving.service import Report, Status, first_to_end
from verifier_svc.api.admission import Admission
from verifier_svc.api.verifier import Verifier
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.handshake import EarlyHellos

if TYPE_CHECKING:
    from draftwire.models.runner import ModelRunner
    from verifier_svc.loop import EngineLoop

log = logging.getLogger(__name__)


async def serve(
    settings: VerifierSettings,
    report: Report,
    random: Random | None = None,
    step_of: "Callable[[EngineLoop], StepFunction]" = attrgetter("step"),
    stop: asyncio.Event | None = None,
    rank: Rank | None = None,
    own_hello: Callable[[], Hello] | None = None,
) -> None:
    """Serves until cancelled, or until `stop` is set and the live calls have had their grace.

    `random` gives unseeded requests their randomness. `step_of` runs on the model thread once the
    target has loaded, and may add work to its steps. With `rank`, this is rank 0 of the target.
    `own_hello` loads a drafter in this process, where the memory plan needs to know of that.
    """
    # aiohttp and the OpenTelemetry SDK are slow to import, for a client.
    from draftwire.telemetry.providers import Telemetry
    from verifier_svc.api.ports import Ports
    from verifier_svc.telemetry.engine_metrics import EngineMetrics

    telemetry, thread = Telemetry("verifier"), ModelThread(settings.model.step_timeout)
    admission = Admission(max_batch=settings.model.max_batch, max_queue=settings.limits.max_queue)
    loaded: asyncio.Future[Verifier] = asyncio.get_running_loop().create_future()
    mailbag = Mailbag(asyncio.get_running_loop())
    early = EarlyHellos(awaits_one=settings.awaits_drafter)
    ports = Ports(settings, loaded, early, telemetry)

    def neighbour(target: "ModelRunner") -> Neighbour:
        if own_hello:
            early.add(own_hello())
        return early.as_neighbour(target)

    def load() -> tuple[Verifier, StepFunction]:
        # These import torch and transformers, which takes seconds.
        from draftwire.models.runner import ModelRunner
        from verifier_svc.engine.engine import Engine
        from verifier_svc.loop import EngineLoop

        target = ModelRunner(
            settings.model, lambda text: report(Status(text)), rank=rank, neighbour=neighbour
        )
        loop = EngineLoop(Engine(target, settings, random or SystemRandom()), settings)
        loop.on_step = EngineMetrics(telemetry, loop, settings.served_name).record
        return Verifier(loop, thread, mailbag, admission, settings), step_of(loop)

    async def work(addresses: dict[str, str]) -> None:
        log.info("loading %s", settings.model.name)
        verifier, step = await thread.load(load)
        loaded.set_result(verifier)
        await ports.set_serving()
        clients, drafters, http = (addresses[e] for e in ("--port", "--draft-port", "--http-port"))
        log.info("serving clients on %s and drafters on %s", clients, drafters)
        log.info("serving the OpenAI API on http%s://%s/v1", "s" * bool(settings.access.tls), http)
        report(Status("ready", ready=True))
        await thread.run(step)

    async def drain() -> None:
        await (stop or asyncio.Event()).wait()
        await ports.set_stopping()
        log.info("stopping; live requests have %g s to end", settings.shutdown_grace)
        await admission.drain(settings.shutdown_grace)

    # Calls end their spans on the model thread, so that stops after the ports and before the flush.
    async with telemetry, thread, ports.listening() as addresses:
        report(Status("starting", addresses=addresses))
        try:
            await first_to_end(work(addresses), drain(), *([rank.watch()] if rank else []))
        finally:
            await ports.set_stopping()
            admission.close()
