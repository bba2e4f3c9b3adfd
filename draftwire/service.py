"""What both services run on: a gRPC server with health and reflection, and a model thread."""

import asyncio
import queue
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftwire.errors import StartupError

P = ParamSpec("P")
T = TypeVar("T")

MAX_REQUEST_BYTES = 4 << 20


@dataclass(frozen=True)
class Status:
    """How far a service has come, for whoever started it."""

    text: str
    ready: bool = False
    addresses: dict[str, str] = field(default_factory=dict)  # by option, such as "--port"


Report = Callable[[Status], None]
Turn = Callable[[], float | None]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@asynccontextmanager
async def binding(host: str, port: int, option: str) -> AsyncIterator[str]:
    """Gives the host's one address to bind, and names the option if the block cannot bind it."""
    try:
        # Given a name, gRPC is content with any of its addresses, and would miss a busy one.
        found = await asyncio.get_running_loop().getaddrinfo(host, None)
        host = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
        yield host
    except (RuntimeError, OSError, UnicodeError):
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {option} is in use,"
            " or --host is not an address of this machine"
        ) from None


class Listener:
    """A gRPC server on one port. Its health is NOT_SERVING until `set_serving`."""

    def __init__(self, *services: str, max_message_bytes: int = MAX_REQUEST_BYTES) -> None:
        # With SO_REUSEPORT, which is gRPC's default, binding a busy port would succeed.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", max_message_bytes)]
        self.server = grpc.aio.server(options=options)
        self._services = services
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    @asynccontextmanager
    async def listening(self, host: str, port: int, option: str) -> AsyncIterator[str]:
        """Serves for the length of the block, and gives the address. Port 0 picks a free one."""
        async with binding(host, port, option) as host:
            port = self.server.add_insecure_port(join_address(host, port))
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await self.server.start()
        try:
            yield join_address(host, port)
        finally:
            await self.server.stop(None)

    async def set_serving(self) -> None:
        await self._set_health(health_pb2.HealthCheckResponse.SERVING)

    async def _set_health(self, status: int) -> None:
        for service in ("", *self._services):
            await self._health.set(service, status)


class ModelThread:
    """The one thread that touches a service's model and its sequences.

    The event loop stays free for I/O during a forward pass, and reaches that state only by `call`.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "model")
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    async def load(self, loader: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._executor.submit(loader))

    def call(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Has the thread make this call between two turns."""
        self._calls.put(partial(function, *args, **kwargs))

    async def run(self, turn: Turn) -> None:
        """Takes turns until cancelled, or one fails.

        A turn returns the most seconds to wait for a call before the next, or None for no limit.
        """
        try:
            await asyncio.wrap_future(self._executor.submit(self._take_turns, turn))
        finally:
            self._calls.put(None)
            await asyncio.to_thread(self._executor.shutdown)

    def _take_turns(self, turn: Turn) -> None:
        while True:
            wait = turn()
            with suppress(queue.Empty):
                while call := self._calls.get(timeout=wait):
                    call()
                    wait = 0
                return


def sender_to(inbox: asyncio.Queue[T]) -> Callable[[T], object]:
    """A function by which the model thread puts items in a queue of the running loop."""
    loop = asyncio.get_running_loop()
    return lambda item: loop.call_soon_threadsafe(inbox.put_nowait, item)


async def first_to_end(*work: Coroutine[Any, Any, object]) -> None:
    """Runs all until one ends, then cancels the others. Raises what that one raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
