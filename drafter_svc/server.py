"""Starts the drafter: its health port, its method, and then its link to the verifier."""

import logging
from functools import partial

import numpy as np

from drafter_svc.engine import Engine
from drafter_svc.link import VerifierLink
from drafter_svc.loading import load_drafter
from drafter_svc.settings import DrafterSettings
from draftwire.grammar.compiler import GrammarCompiler
from draftwire.service import Listener, ModelThread, Report, Status, first_to_end
from draftwire.speculation import Hello

log = logging.getLogger(__name__)


async def serve(
    settings: DrafterSettings, report: Report, random: np.random.Generator | None = None
) -> None:
    """Drafts until cancelled. `random` makes the draws for unseeded requests."""
    listener, thread = Listener(), ModelThread()
    async with listener.listening(settings.host, settings.port, "--port") as address:
        report(Status("starting", addresses={"--port": address}))
        log.info("loading %s; health is on %s", settings.name, address)
        engine = await thread.load(partial(load_engine, settings, report))
        await listener.set_serving()
        link = VerifierLink(settings.verifier, engine, thread, np.random.default_rng(random))
        await first_to_end(thread.run(engine.turn), link.run(report))


def load_engine(settings: DrafterSettings, report: Report) -> Engine:
    drafter = load_drafter(settings, lambda text: report(Status(text)))
    hello = Hello(
        drafter.tokenizer_fingerprint,
        drafter.max_context,
        settings.model.max_batch,
        settings.limits.nodes,
        features=drafter.features,
        fixed_budget=settings.limits.fixed_budget,
        hardware=drafter.hardware,
    )
    if drafter.tokenizer is None:
        return Engine(drafter, hello, None)
    return Engine(drafter, hello, GrammarCompiler(drafter.tokenizer, trusted=True).compile)
