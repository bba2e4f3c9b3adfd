"""Starts a verifier and a drafter as child processes, and never leaves one behind."""

import logging
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing import Pipe
from tempfile import TemporaryDirectory

from drafter_svc.settings import DrafterSettings
from draftwire.errors import DraftwireError, StartupError
from draftwire.serving.service import Status
from draftwire_cli.in_process import InProcess
from draftwire_cli.process import Settings, role_of
from verifier_svc.settings import VerifierSettings

STDERR = 2
STOP_SECONDS = 3  # then a child is killed
FLUSH_SECONDS = 15  # for a verifier's last step and its telemetry

Reports = queue.SimpleQueue[tuple[Settings, Status | DraftwireError]]


@dataclass(frozen=True)
class Services:
    address: str
    processes: dict[str, subprocess.Popen[bytes]]  # by role
    reports: Reports
    method: str = ""  # if the drafter chose it

    def failures(self) -> Iterator[tuple[str, DraftwireError]]:
        """Waits for the children to fail or exit, and gives the role and the cause."""
        while True:
            settings, status = self.reports.get()
            if isinstance(status, DraftwireError):
                yield role_of(settings), status

    def check(self) -> None:
        """Raises if a child has exited."""
        for role, process in self.processes.items():
            if (code := process.poll()) is not None:
                raise _exit_error(role, code)

    def drain(self, grace: float) -> None:
        """Stops the verifier first, so that its last answers still have their drafter."""
        verifier = self.processes["verifier"]
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # only Ctrl-C cuts the grace short
        verifier.terminate()
        with suppress(subprocess.TimeoutExpired):
            try:
                verifier.wait(grace + FLUSH_SECONDS)
            except KeyboardInterrupt:
                verifier.send_signal(signal.SIGINT)
                verifier.wait(FLUSH_SECONDS)
        if verifier.returncode:
            raise _exit_error("verifier", verifier.returncode)


@contextmanager
def launch(
    verifier: VerifierSettings,
    drafter: DrafterSettings | None,
    *,
    in_process: bool = False,
    log_level: int = logging.ERROR,
    show: Callable[[Settings, Status], None] = lambda *_: None,
) -> Iterator[Services]:
    """Enters once the drafter, if any, has attached. Raises what a child failed with."""
    reports: Reports = queue.SimpleQueue()
    with ExitStack() as children:
        if drafter and verifier.access.tls:
            # Our own drafter has no certificate that the draft port would take, nor the reverse.
            private = children.enter_context(TemporaryDirectory())
            verifier = replace(verifier, draft_socket=f"unix:{private}/draft")
        verifier = replace(verifier, awaits_drafter=bool(drafter))
        first: Settings = verifier
        if drafter and in_process:
            first, drafter = InProcess(verifier, drafter), None
        processes = {"verifier": children.enter_context(child(first, log_level, reports))}
        address, method, ready = "", "", set[str]()
        while ready != processes.keys():
            settings, status = reports.get()
            if isinstance(status, DraftwireError):
                raise status
            show(settings, status)
            method = status.method or method
            if status.ready:
                ready.add(role_of(settings))
            if settings is first and status.addresses:
                address = status.addresses["--port"]
                if drafter:
                    drafter = replace(
                        drafter,
                        verifiers=(verifier.draft_socket or status.addresses["--draft-port"],),
                        token=verifier.access.draft_token,
                        tls=verifier.access.tls,
                    )
                    processes["drafter"] = children.enter_context(
                        child(drafter, log_level, reports)
                    )
        yield Services(address, processes, reports, method)


@contextmanager
def child(
    settings: Settings, log_level: int, reports: Reports
) -> Iterator[subprocess.Popen[bytes]]:
    # -P keeps the working folder off the import path. In a session of its own, the child does
    # not get the terminal's Ctrl-C, and is stopped from here instead.
    pipe, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "draftwire_cli.process", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=STDERR,  # libraries print, and our standard output is the answer's
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )

    def listen() -> None:
        with pipe, suppress(EOFError, OSError):  # OSError if it dies within a message
            pipe.send((settings, log_level))
            while True:
                if isinstance(report := pipe.recv(), Warning):
                    _warn(str(report))
                else:
                    reports.put((settings, report))
        reports.put((settings, _exit_error(role_of(settings), process.wait())))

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


@cache  # once, though both services may load the same tokenizer
def _warn(text: str) -> None:
    print(f"draftwire: warning: {text}", file=sys.stderr, flush=True)


def _exit_error(role: str, code: int) -> StartupError:
    how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
    return StartupError(f"the {role} {how}")
