"""A pair of services as if on two machines: each has its own core, and a delay lies between."""

import asyncio
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from draftwire import DraftwireError
from draftwire_cli.children import Reports, child
from draftwire_cli.launcher import Services, launch
from draftwire_cli.options import PairOptions


@contextmanager
def launch_apart(pair: PairOptions, round_trip: float) -> Iterator[Services]:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    reports: Reports = queue.SimpleQueue()
    with ExitStack() as stack:
        with _pinned(first):
            services = stack.enter_context(launch(pair.verifier(), None))
        with _pinned(second):
            proxy = stack.enter_context(delayed(services.addresses["--draft-port"], round_trip / 2))
            services.processes["drafter"] = stack.enter_context(
                child(replace(pair.drafter(), verifiers=(proxy,)), logging.ERROR, reports)
            )
        while True:
            if isinstance(status := reports.get()[1], DraftwireError):
                raise status
            if status.ready:
                break
        yield services


@contextmanager
def delayed(address: str, seconds: float) -> Iterator[str]:
    """Gives the address of a proxy that holds every byte back, in each direction."""
    loop = asyncio.new_event_loop()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                loop.call_later(seconds, writer.write, data)
        loop.call_later(seconds, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(*address.rsplit(":", 1))
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    with closing(loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))) as server:
        threading.Thread(target=loop.run_forever, daemon=True).start()
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@contextmanager
def _pinned(core: int) -> Iterator[None]:
    """The processes and threads that start meanwhile stay on this core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
