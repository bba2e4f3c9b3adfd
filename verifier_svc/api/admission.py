"""Which calls the verifier takes, and what it holds for each. It belongs to the event loop."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from draftwire.errors import RequestError
from verifier_svc.engine.sequence import StepOutput

Event = tuple[int, StepOutput | RequestError]  # of the answer with that index

MOST_UNREAD = 1024  # steps, over all of a call's samples
STALLED_SECONDS = 10  # a client that has read nothing for so long may lose its place


class Inbox:
    """A call's steps, until its client reads them. While too many wait, the call is paused."""

    def __init__(self, set_paused: Callable[[bool], object], end: Callable[[], object]) -> None:
        self._set_paused, self._end, self._is_paused = set_paused, end, False
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._unread_since = 0.0

    @property
    def is_stalled(self) -> bool:
        return not self._events.empty() and time.monotonic() > self._unread_since + STALLED_SECONDS

    def put(self, event: Event) -> None:
        if self._events.empty():
            self._unread_since = time.monotonic()
        self._events.put_nowait(event)
        if self._events.qsize() >= MOST_UNREAD and not self._is_paused:
            self._is_paused = True
            self._set_paused(True)

    async def get(self) -> Event:
        if self._is_paused and self._events.empty():
            self._is_paused = False
            self._set_paused(False)
        self._unread_since = time.monotonic()
        return await self._events.get()

    def drop(self, error: RequestError) -> None:
        """Frees what the call holds now, since its client may never read on."""
        self._end()
        self._events = asyncio.Queue()
        self.put((0, error))


class Admission:
    """Each sample takes a place, from before its prompt is read until its call ends."""

    def __init__(self, *, max_batch: int, max_queue: int) -> None:
        self._free = self._places = max_batch + max_queue
        self._limit = f"--max-batch ({max_batch}) and --max-queue ({max_queue})"
        self._is_open = True
        self._inboxes: dict[Inbox, int] = {}  # with their places
        self._handlers: set[asyncio.Task[Any]] = set()  # a reply may be written after its steps

    def require_open(self) -> None:
        if not self._is_open:
            raise RequestError("the verifier is shutting down", grpc.StatusCode.UNAVAILABLE)

    @contextmanager
    def admitting(self, inbox: Inbox, samples: int) -> Iterator[None]:
        self.require_open()
        self._make_room(samples)
        self._free -= samples
        self._inboxes[inbox] = samples
        if handler := asyncio.current_task():
            self._handlers.add(handler)
            handler.add_done_callback(self._handlers.discard)
        try:
            yield
        finally:
            self._free += self._inboxes.pop(inbox, 0)

    def hold_for(self, work: asyncio.Future[Any]) -> None:
        """Keeps a place for work that its call has left behind, so that such work is bounded."""

        def release(_: object) -> None:
            self._free += 1

        self._free -= 1
        work.add_done_callback(release)

    async def drain(self, seconds: float) -> None:
        """Takes no more calls, and gives the live ones so long to end."""
        self._is_open = False
        if self._handlers:
            await asyncio.wait(self._handlers, timeout=seconds)

    def close(self) -> None:
        """Fails the live calls."""
        self._is_open = False
        for inbox in self._inboxes:
            message = "the verifier stopped before the answer's end"
            inbox.put((0, RequestError(message, grpc.StatusCode.UNAVAILABLE)))

    def _make_room(self, samples: int) -> None:
        if samples > self._places:
            raise RequestError(f"samples must be at most {self._places}, for {self._limit}")
        full = grpc.StatusCode.RESOURCE_EXHAUSTED
        while samples > self._free:
            if not (stalled := next((each for each in self._inboxes if each.is_stalled), None)):
                room = f"{self._limit} leave room for {max(0, self._free)} samples"
                raise RequestError(f"the queue is full: {room}", full)
            self._free += self._inboxes.pop(stalled)
            stalled.drop(RequestError("the queue was full, and this stream was not read", full))
