"""Starts one service as a child process, and never leaves it behind."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import Pipe

from draftwire.errors import DraftwireError, StartupError
from draftwire.serving.service import Status
from draftwire.telemetry import stderr
from draftwire_cli.process import Settings, role_of
from verifier_svc.sharded import Sharded

STOP_SECONDS = 3  # then a child is killed

Reports = queue.SimpleQueue[tuple[Settings, Status | DraftwireError]]


@contextmanager
def child(
    settings: Settings, log_level: int, reports: Reports, variables: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """`variables` are set for it, unless they are set already. Rank 0 takes over its listener."""
    # -P keeps the working folder off the import path. In a session of its own, the child does
    # not get the terminal's Ctrl-C, and is stopped from here instead.
    pipe, theirs = Pipe()
    listener = settings.rank.listener if isinstance(settings, Sharded) else None
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "draftwire_cli.process", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=stderr.DESCRIPTOR,  # libraries print, and our standard output is the answer's
            pass_fds=[theirs.fileno(), *([listener] if listener else [])],
            env={**(variables or {}), **os.environ},
            start_new_session=True,
        )
    if listener:
        os.close(listener)

    def listen() -> None:
        with pipe, suppress(EOFError, OSError):  # OSError if it dies within a message
            pipe.send((settings, log_level))
            while True:
                if isinstance(report := pipe.recv(), Warning):
                    _warn(str(report))
                else:
                    reports.put((settings, report))
        reports.put((settings, exit_error(role_of(settings), process.wait())))

    try:
        threading.Thread(target=listen, daemon=True).start()
        yield process
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
        finally:  # also reached by a second Ctrl-C
            process.kill()
            process.wait()


def exit_error(role: str, code: int) -> StartupError:
    how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
    return StartupError(f"the {role} {how}")


@cache  # once, though both services may load the same tokenizer
def _warn(text: str) -> None:
    print(f"draftwire: warning: {text}", file=sys.stderr, flush=True)
