"""A process's place among those that hold one target. It needs no torch."""

import asyncio
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import NoReturn

from draftwire.errors import DraftwireError


class RankLostError(DraftwireError):
    """Another rank has failed, so that this one can do nothing more."""


@dataclass
class Rank:
    index: int
    count: int
    local_index: int  # this and the next are of the ranks on its machine
    local_count: int
    port: int | None = None  # where they meet, on loopback. None if torchrun has arranged that
    listener: int | None = None  # rank 0's descriptor of that port
    has_joined: bool = False

    def __post_init__(self) -> None:
        self._loss: Future[str] = Future()

    def __reduce__(self) -> tuple[type["Rank"], tuple[object, ...]]:
        return Rank, astuple(self)

    def lose(self, cause: str) -> None:
        """Any thread may call. The first cause counts."""
        with suppress(InvalidStateError):
            self._loss.set_result(cause)

    async def watch(self) -> NoReturn:
        raise RankLostError(await asyncio.wrap_future(self._loss))
