"""A drafter on the verifier's own model thread: the same messages, with no stream between."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from drafter_svc.server import load_engine
from drafter_svc.settings import DrafterSettings
from draftwire.errors import StartupError
from draftwire.protocol.speculation import VerifierEvent
from draftwire.serving.model_thread import Turn
from draftwire.serving.service import Report
from verifier_svc import server
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.connection import Dismissal, Link, mismatch, welcome_of

if TYPE_CHECKING:
    from draftwire.telemetry.providers import Telemetry
    from verifier_svc.engine.engine import Engine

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
        turn_of = partial(_joined, settings.drafter, report, telemetry)
        await server.serve(settings.verifier, report, turn_of=turn_of, stop=stop)


def _joined(
    settings: DrafterSettings, report: Report, telemetry: "Telemetry", verifier: "Engine"
) -> Turn:
    """Loads and attaches the drafter. Returns the turn that the two then take together."""
    drafter, pool = load_engine(settings, report, telemetry), verifier.drafters
    if reason := mismatch(drafter.hello, verifier.target):
        raise StartupError(f"the verifier refused this drafter: {reason}")

    def draft(news: Iterable[VerifierEvent] = ()) -> float | None:
        if link not in pool.links:
            return None
        try:
            session.receive(news)
            return drafter.turn()
        except Exception:
            log.exception("the drafter failed, so decoding is plain")
            pool.detach(link)
            return None

    def deliver(news: list[VerifierEvent] | Dismissal) -> None:
        if isinstance(news, Dismissal):
            drafter.detach(session)
        else:
            draft(news)

    link = Link("in this process", replace(drafter.hello, hardware=()), deliver)  # one thread
    welcome, send = welcome_of(verifier.target), partial(pool.receive, link)
    session = drafter.new_session(welcome, send, np.random.default_rng())
    drafter.attach(session)
    pool.attach(link)

    def turn() -> float | None:
        waits = verifier.turn(), draft()
        return min((each for each in waits if each is not None), default=None)

    return turn
