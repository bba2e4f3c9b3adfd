"""What both services start with: their status, their addresses, and their tasks."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from draftwire.errors import StartupError

IDLE_SECONDS = 120.0  # beyond most proxies' own limit, so that they are the ones to close


@dataclass(frozen=True)
class Status:
    """How far a service has come, for whoever started it."""

    text: str
    ready: bool = False
    addresses: dict[str, str] = field(default_factory=dict)  # by option, such as "--port"
    method: str = ""  # if a drafter has chosen its own; the text then says why, and stays on show


Report = Callable[[Status], None]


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
            " or the host is not an address of this machine"
        ) from None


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
