"""Runs one service as the whole of a process.

`python -m draftwire_cli.process PIPE` is how the launcher starts one. It reads its settings from
that descriptor, writes its status to it, and exits when it closes, so that it cannot outlive the
launcher and hold its ports, however that ends.
"""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

import uvloop

from drafter_svc import server as drafter
from drafter_svc.settings import DrafterSettings
from draftwire.errors import DraftwireError, first_line
from draftwire.serving.files import raise_file_limit, watch_open_files
from draftwire.serving.service import Report, Status, first_to_end
from draftwire.telemetry import stderr
from draftwire.telemetry.logs import TOKENIZER_LOGS, start_logging
from draftwire_cli import in_process
from draftwire_cli.in_process import InProcess
from verifier_svc import server as verifier
from verifier_svc import sharded
from verifier_svc.settings import VerifierSettings
from verifier_svc.sharded import Sharded

Settings = VerifierSettings | DrafterSettings | InProcess | Sharded


def role_of(settings: Settings) -> str:
    return "drafter" if isinstance(settings, DrafterSettings) else "verifier"


def run_service(
    settings: Settings,
    *,
    log_level: int,
    report: Report,
    fail: Callable[[DraftwireError], None],
) -> int:
    """Serves until SIGINT or SIGTERM, and gives the status for `leave`."""

    def report_and_settle(status: Status) -> None:
        # A full collection of all that has loaded would stall every stream for half a second.
        if status.ready and not gc.get_freeze_count():
            gc.collect()
            gc.freeze()
        report(status)

    start_logging(role_of(settings), log_level)
    raise_file_limit()
    try:
        uvloop.run(_serve(settings, report_and_settle))
        return 0
    except DraftwireError as error:
        fail(error)
    except Exception as error:
        logging.exception("the %s failed: %s", role_of(settings), first_line(error))
    return 1


def leave(status: int) -> NoReturn:
    """A normal exit would wait for the model thread, which may be in the middle of a download."""
    stderr.drain()
    os._exit(status)


async def _serve(settings: Settings, report: Report) -> None:
    stop, hurry, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()
    # SIGTERM may come twice, from a supervisor and from the launcher. Only Ctrl-C cuts the grace.
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (hurry if stop.is_set() else stop).set())
    match settings:
        case VerifierSettings():
            serving = verifier.serve(settings, report, stop=stop)
        case InProcess():
            serving = in_process.serve(settings, report, stop)
        case Sharded():
            serving = sharded.serve(settings, report, stop)
        case DrafterSettings():
            serving = first_to_end(drafter.serve(settings, report), stop.wait())
    await first_to_end(serving, hurry.wait(), watch_open_files())


def _run_for_launcher() -> NoReturn:
    pipe = Connection(int(sys.argv[1]))

    def report(status: Status | Warning | DraftwireError) -> None:
        try:
            pipe.send(status)
        except ConnectionError:
            os._exit(1)

    def divert(record: logging.LogRecord) -> bool:
        report(Warning(record.getMessage()))
        return False

    def stop_with_launcher() -> None:
        pipe.poll(None)  # nothing more is sent, so this returns when the other end closes
        os._exit(1)

    try:
        settings, log_level = pipe.recv()
    except EOFError:
        os._exit(1)
    if log_level > logging.WARNING:  # progress is on show, and would erase a line written here
        for name in TOKENIZER_LOGS:
            logging.getLogger(name).addFilter(divert)
    threading.Thread(target=stop_with_launcher, daemon=True).start()
    leave(run_service(settings, log_level=log_level, report=report, fail=report))


if __name__ == "__main__":
    _run_for_launcher()
