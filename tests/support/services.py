"""The real services on real sockets: in the test's event loop, or as the installed command."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import fields
from pathlib import Path
from random import Random

import numpy as np

from drafter_svc import server as drafter
from drafter_svc.settings import DrafterSettings
from draftwire.settings import ModelSettings
from tests.support.lockstep import FULL_TREES
from verifier_svc import server as verifier
from verifier_svc.limits import Limits
from verifier_svc.settings import Overlap, VerifierSettings

COMMAND = str(Path(sys.executable).with_name("draftwire"))


def draftwire(*arguments, **options):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


@asynccontextmanager
async def running(serve, settings, *random, until_ready=True):
    """Gives the service's addresses by option."""
    addresses, started, loop = {}, asyncio.Event(), asyncio.get_running_loop()

    def report(status):
        addresses.update(status.addresses)
        if status.ready or not until_ready:
            loop.call_soon_threadsafe(started.set)

    task = asyncio.create_task(serve(settings, report, *random))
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


def verifier_settings(name, **options):
    """Each option is of the verifier, of its limits or of its model."""

    def take(cls):
        return {each.name: options.pop(each.name) for each in fields(cls) if each.name in options}

    own = {"port": 0, "draft_port": 0, "http_port": 0, "draft_timeout": 60, "overlap": Overlap.OFF}
    own["draft_patience"] = 60
    own |= take(VerifierSettings) | {"limits": Limits(**take(Limits))}
    return VerifierSettings(ModelSettings(name, **options), **own)


def running_verifier(name, *, until_ready=True, **options):
    settings = verifier_settings(name, **options)
    return running(verifier.serve, settings, Random(1), until_ready=until_ready)


def drafter_settings(name, address, limits=FULL_TREES, *, with_lookup=False, **options):
    model = ModelSettings(name, **options)
    return DrafterSettings(model, (address,), limits=limits, with_lookup=with_lookup)


def running_drafter(*arguments, until_ready=True, **options):
    return running_drafter_with(drafter_settings(*arguments, **options), until_ready=until_ready)


def running_drafter_with(settings, *, until_ready=True):
    return running(drafter.serve, settings, np.random.default_rng(2), until_ready=until_ready)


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
