"""A verifier as one of several ranks: rank 0 serves, and the others only compute."""

import asyncio
from dataclasses import dataclass

from draftwire.distributed.rank import Rank, RankLostError
from draftwire.serving.model_thread import ModelThread
from draftwire.serving.service import Report, first_to_end
from verifier_svc import server
from verifier_svc.settings import VerifierSettings


@dataclass(frozen=True)
class Sharded:
    verifier: VerifierSettings
    rank: Rank

    @property
    def name(self) -> str:
        return self.verifier.name


async def serve(settings: Sharded, report: Report, stop: asyncio.Event) -> None:
    model, rank = settings.verifier.model, settings.rank
    if not rank.index:
        return await server.serve(settings.verifier, report, stop=stop, rank=rank)

    def follow() -> None:
        from draftwire.models.runner import ModelRunner  # torch takes seconds to import

        ModelRunner(model, rank=rank)

    async def stopped() -> None:
        """A supervisor signals all ranks at once, and rank 0 still needs this one to drain."""
        await stop.wait()
        if rank.has_joined:
            await asyncio.Event().wait()

    try:
        async with ModelThread(model.step_timeout) as thread:
            await first_to_end(thread.load(follow), rank.watch(), stopped())
    except RankLostError:
        if not stop.is_set():
            raise
