"""Starts the drafter: its health port, its method, and then its link to the verifier."""

import logging

import numpy as np

from drafter_svc.drafter import Drafter
from drafter_svc.engine import Engine
from drafter_svc.link import VerifierLink
from drafter_svc.settings import DrafterSettings, Method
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
        log.info("loading %s; health is on %s", settings.model.name, address)
        drafter = await thread.load(lambda: _load(settings, report))
        grammars = await thread.load(lambda: GrammarCompiler(drafter.tokenizer, trusted=True))
        await listener.set_serving()
        hello = Hello(
            drafter.tokenizer_fingerprint,
            drafter.max_context,
            settings.model.max_batch,
            settings.limits.nodes,
        )
        engine = Engine(drafter, grammars.compile)
        link = VerifierLink(settings.verifier, hello, engine, thread, np.random.default_rng(random))
        await first_to_end(thread.run(engine.turn), link.run(report))


def _load(settings: DrafterSettings, report: Report) -> Drafter:
    match settings.method:
        case Method.MODEL:
            # These import torch and transformers, which takes seconds.
            from drafter_svc.methods.model import ModelDrafter
            from draftwire.model.runner import ModelRunner

            model = ModelRunner(settings.model, lambda text: report(Status(text)), draft=True)
            return ModelDrafter(model, settings.limits)
