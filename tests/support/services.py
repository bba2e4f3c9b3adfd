"""The real services on real sockets: in the test's event loop, or as the installed command."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random

import numpy as np

from drafter_svc import server as drafter
from drafter_svc.settings import DrafterSettings
from draftwire.settings import ModelSettings
from tests.support.lockstep import FULL_TREES
from verifier_svc import server as verifier
from verifier_svc.settings import Overlap, VerifierSettings

COMMAND = str(Path(sys.executable).with_name("draftwire"))


def draftwire(*arguments, **options):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


@asynccontextmanager
async def _running(serve, settings, random, *, until_ready=True):
    """Gives the service's addresses by option."""
    addresses, started, loop = {}, asyncio.Event(), asyncio.get_running_loop()

    def report(status):
        addresses.update(status.addresses)
        if status.ready or not until_ready:
            loop.call_soon_threadsafe(started.set)

    task = asyncio.create_task(serve(settings, report, random))
    task.add_done_callback(lambda _: started.set())
    try:
        await started.wait()
        if not task.done():
            yield addresses
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


def running_verifier(name, *, until_ready=True, draft_timeout=60, overlap=Overlap.OFF, **options):
    ports = {each: options.pop(each, 0) for each in ("port", "draft_port", "http_port")}
    own = ports | {"max_step_spans": options.pop("max_step_spans", VerifierSettings.max_step_spans)}
    settings = VerifierSettings(
        ModelSettings(name, **options), **own, draft_timeout=draft_timeout, overlap=overlap
    )
    return _running(verifier.serve, settings, Random(1), until_ready=until_ready)


def running_drafter(
    name, address, limits=FULL_TREES, *, until_ready=True, with_lookup=False, **options
):
    settings = DrafterSettings(
        ModelSettings(name, **options), address, limits=limits, with_lookup=with_lookup
    )
    return running_drafter_with(settings, until_ready=until_ready)


def running_drafter_with(settings, *, until_ready=True):
    return _running(drafter.serve, settings, np.random.default_rng(2), until_ready=until_ready)


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 - the state belongs to another thread
            await asyncio.sleep(0.005)


def capture(monkeypatch, cls):
    """A list that gets every instance of `cls` made from now on."""
    made, construct = [], cls.__init__

    def record(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        made.append(self)

    monkeypatch.setattr(cls, "__init__", record)
    return made
