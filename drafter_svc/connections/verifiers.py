"""Keeps one connection to each address that --verifier stands for."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

from drafter_svc.connections.connection import VerifierConnection
from draftwire.errors import StartupError
from draftwire.serving.service import Report, Status, join_address

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 5.0


async def addresses_of(name: str) -> set[str]:
    """Only the IPv4 ones if it has any, or a verifier with both kinds would count twice."""
    host, _, port = name.rpartition(":")
    if host == "unix":
        return {name}
    found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None)
    chosen = [each for each in found if each[0] == socket.AF_INET] or found
    return {join_address(str(each[4][0]), int(port)) for each in chosen}


class Verifiers:
    def __init__(
        self, names: Iterable[str], dial: Callable[[str, str], VerifierConnection]
    ) -> None:
        """`dial` gets an address, and the name that led to it."""
        self._addresses: dict[str, set[str] | None] = dict.fromkeys(names)  # None until first tried
        self._dial = dial
        self._connections: dict[str, tuple[VerifierConnection, asyncio.Task[NoReturn]]] = {}
        self._changed = asyncio.Event()

    async def run(self, report: Report) -> NoReturn:
        """Raises StartupError once every verifier refuses this drafter."""
        resolving = [asyncio.create_task(self._follow(name)) for name in self._addresses]
        try:
            while True:
                self._update()
                connections = [connection for connection, _ in self._connections.values()]
                if all(self._addresses.values()) and all(
                    connection.refusal for connection in connections
                ):
                    raise StartupError(connections[0].refusal)
                ready = any(connection.is_drafting for connection in connections)
                report(Status("ready" if ready else "waiting for the verifier", ready=ready))
                await self._changed.wait()
                self._changed.clear()
        finally:
            tasks = [*resolving, *(task for _, task in self._connections.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _follow(self, name: str) -> NoReturn:
        """While a name does not resolve, its last addresses stand."""
        while True:
            before = found = self._addresses[name]
            with suppress(OSError, UnicodeError):
                found = await addresses_of(name)
            if found is None:
                log.warning("%s has no address yet", name)
            self._addresses[name] = found or set()
            if self._addresses[name] != before:
                self._changed.set()
            await asyncio.sleep(RESOLVE_SECONDS)

    def _update(self) -> None:
        wanted = {each: name for name, found in self._addresses.items() for each in found or ()}
        for address, (connection, task) in list(self._connections.items()):
            if task.done():
                task.result()
            # A verifier that is stopping leaves DNS first, and its last answers still take trees.
            if address not in wanted and not connection.is_drafting:
                log.info("forgot the verifier at %s", address)
                task.cancel()
                del self._connections[address]
        for address in wanted.keys() - self._connections.keys():
            connection = self._dial(address, wanted[address])
            task = asyncio.create_task(connection.run(self._changed.set))
            task.add_done_callback(lambda _: self._changed.set())
            self._connections[address] = connection, task
