"""A standard error that no write waits for, and none fails on: its reader may stall or leave."""

import atexit
import io
import os
import sys
import threading
from collections import deque
from typing import Any

DESCRIPTOR = 2
MOST_HELD = 1 << 20  # bytes
DRAIN_SECONDS = 1.0


class LossyStream(io.RawIOBase):
    """A thread of its own does the writing. What it cannot hold or write is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._changed = descriptor, threading.Condition()
        self._pieces, self._held = deque[bytes](), 0
        self.dropped_lines = 0
        threading.Thread(target=self._pass_on, name="stderr", daemon=True).start()

    def write(self, data: Any) -> int:
        piece = bytes(data)
        with self._changed:
            if self._held > MOST_HELD:
                self.dropped_lines += piece.count(b"\n")
            else:
                self._pieces.append(piece)
                self._held += len(piece)
                self._changed.notify_all()
        return len(piece)

    def drain(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held, seconds)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces)
                rest = piece = self._pieces.popleft()
            lost = 0
            try:
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            except OSError:
                lost = rest.count(b"\n")
            with self._changed:
                self._held -= len(piece)
                self.dropped_lines += lost
                self._changed.notify_all()


def make_lossy() -> None:
    """For a process that must serve on, whatever becomes of its log."""
    stream: Any = LossyStream(DESCRIPTOR)
    sys.stderr = io.TextIOWrapper(stream, errors="backslashreplace", line_buffering=True)
    atexit.register(drain)


def dropped_lines() -> int:
    return stream.dropped_lines if (stream := _lossy()) else 0


def drain() -> None:
    """Gives the last lines a moment to be written, before the process exits."""
    if stream := _lossy():
        stream.drain(DRAIN_SECONDS)


def _lossy() -> LossyStream | None:
    stream: object = getattr(sys.stderr, "buffer", None)
    return stream if isinstance(stream, LossyStream) else None
