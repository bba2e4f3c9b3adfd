"""A drafter on the verifier's own model thread: the same messages, with no stream between."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from drafter_svc.engine.engine import Engine
from drafter_svc.server import load_engine
from drafter_svc.settings import DrafterSettings
from draftwire.errors import StartupError
from draftwire.protocol.speculation import VerifierEvent
from draftwire.serving.model_thread import StepFunction
from draftwire.serving.service import Report
from verifier_svc import server
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.connection import Dismissal, DrafterConnection
from verifier_svc.speculation.handshake import mismatch, welcome_of

if TYPE_CHECKING:
    from verifier_svc.loop import EngineLoop

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InProcess:
    verifier: VerifierSettings
    drafter: DrafterSettings

    @property
    def name(self) -> str:
        return self.verifier.name


async def serve(settings: InProcess, report: Report, stop: asyncio.Event | None = None) -> None:
    from draftwire.telemetry.providers import Telemetry  # slow to import, for a client

    async with Telemetry("drafter") as telemetry:
        drafter = replace(settings.drafter, follows_target=True)
        load = cache(partial(load_engine, drafter, report, telemetry))
        await server.serve(
            settings.verifier,
            report,
            step_of=lambda verifier: _joined(load(), verifier),
            stop=stop,
            own_hello=lambda: load().hello,
        )


def _joined(drafter: Engine, verifier: "EngineLoop") -> StepFunction:
    """Attaches the drafter. Returns the step that the two then take together."""
    pool = verifier.drafters
    if reason := mismatch(drafter.hello, verifier.engine.target):
        raise StartupError(f"the verifier refused this drafter: {reason}")

    def draft(events: Iterable[VerifierEvent] = ()) -> float | None:
        if connection not in pool.connections:
            return None
        try:
            session.receive(events)
            return drafter.step()
        except Exception:
            log.exception("the drafter failed, so decoding is plain")
            pool.detach(connection)
            return None

    def deliver(events: list[VerifierEvent] | Dismissal) -> None:
        if isinstance(events, Dismissal):
            drafter.detach(session)
        else:
            draft(events)

    hello = replace(drafter.hello, hardware=())  # one thread, so they never overlap
    connection = DrafterConnection(
        "in this process", hello, deliver, verifier.engine.scheduler, is_in_process=True
    )
    welcome, send = welcome_of(verifier.engine.target), partial(pool.receive, connection)
    session = drafter.new_session(welcome, send, np.random.default_rng())
    drafter.attach(session)
    pool.attach(connection)

    def step() -> float | None:
        waits = verifier.step(), draft()
        return min((each for each in waits if each is not None), default=None)

    return step
