"""Starts a verifier and a drafter as child processes, and never leaves one behind."""

import logging
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory

from drafter_svc.settings import DrafterSettings
from draftwire.errors import DraftwireError, StartupError
from draftwire.serving.service import Status
from draftwire_cli.in_process import InProcess
from draftwire_cli.process import Settings, role_of
from verifier_svc.settings import VerifierSettings

STOP_SECONDS = 3  # then a child is killed
FLUSH_SECONDS = 15  # for a verifier's last step and its telemetry

News = queue.SimpleQueue[tuple[Settings, Status | DraftwireError]]


@dataclass(frozen=True)
class Services:
    address: str
    processes: dict[str, subprocess.Popen[bytes]]  # by role
    news: News

    def failures(self) -> Iterator[tuple[str, DraftwireError]]:
        """Waits for the children to fail or exit, and gives the role and the cause."""
        while True:
            settings, status = self.news.get()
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
    news: News = queue.SimpleQueue()
    with ExitStack() as children:
        if drafter and verifier.access.tls:
            # Our own drafter has no certificate that the draft port would take, nor the reverse.
            private = children.enter_context(TemporaryDirectory())
            verifier = replace(verifier, draft_socket=f"unix:{private}/draft")
        first: Settings = verifier
        if drafter and in_process:
            first, drafter = InProcess(verifier, drafter), None
        processes = {"verifier": children.enter_context(child(first, log_level, news))}
        address, ready = "", set[str]()
        while ready != processes.keys():
            settings, status = news.get()
            if isinstance(status, DraftwireError):
                raise status
            show(settings, status)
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
                    processes["drafter"] = children.enter_context(child(drafter, log_level, news))
        yield Services(address, processes, news)


@contextmanager
def child(settings: Settings, log_level: int, news: News) -> Iterator[subprocess.Popen[bytes]]:
    # -P keeps the working folder off the import path. In a session of its own, the child does
    # not get the terminal's Ctrl-C, and is stopped from here instead.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "draftwire_cli.process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    def listen() -> None:
        assert process.stdout
        with process.stdout, suppress(EOFError):
            while True:
                news.put((settings, pickle.load(process.stdout)))
        news.put((settings, _exit_error(role_of(settings), process.wait())))

    assert process.stdin
    with process.stdin:
        try:
            pickle.dump((settings, log_level), process.stdin)
            process.stdin.flush()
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


def _exit_error(role: str, code: int) -> StartupError:
    how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
    return StartupError(f"the {role} {how}")
