"""Starts a verifier and a drafter as child processes, keeps them running, and stops them."""

import logging
import queue
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import NoReturn

from drafter_svc.settings import DrafterSettings
from draftwire.errors import DraftwireError
from draftwire.serving.service import Status
from draftwire_cli.children import Reports, child, exit_error
from draftwire_cli.in_process import InProcess
from draftwire_cli.process import Settings, role_of
from draftwire_cli.ranks import other_ranks, rank_variables
from verifier_svc.settings import VerifierSettings
from verifier_svc.sharded import Sharded

log = logging.getLogger(__name__)

FLUSH_SECONDS = 15  # for a verifier's last step and its telemetry
FIRST_PAUSE, LONGEST_PAUSE = 1, 60  # seconds before a drafter is started again
STEADY_SECONDS = 600  # a drafter that has lived so long starts again after the first pause


@dataclass
class Services:
    addresses: dict[str, str] = field(default_factory=dict)  # the verifier's, by option
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)  # by role
    reports: Reports = field(default_factory=queue.SimpleQueue)
    method: str = ""  # if the drafter chose it
    restart_drafter: Callable[[], None] = lambda: None

    @property
    def address(self) -> str:
        return self.addresses["--port"]

    def supervise(self) -> NoReturn:
        """Starts the drafter again whenever it ends. Raises what the verifier fails with."""
        pause, started, lost = FIRST_PAUSE, time.monotonic(), None
        due: float | None = None
        while True:
            try:
                wait = None if due is None else max(0, due - time.monotonic())
                settings, status = self.reports.get(timeout=wait)
            except queue.Empty:
                pause, started, due = min(2 * pause, LONGEST_PAUSE), time.monotonic(), None
                try:
                    self.restart_drafter()
                except OSError as error:  # for want of memory, say
                    log.warning("the drafter cannot start: %s; trying again in %d s", error, pause)
                    due = started + pause
                continue
            # A child that fails reports its error, and then its exit.
            if not isinstance(status, DraftwireError) or settings is lost:
                continue
            if role_of(settings) == "verifier":
                raise status
            pause = FIRST_PAUSE if time.monotonic() - started > STEADY_SECONDS else pause
            log.warning("%s; decoding is plain, and the drafter restarts in %d s", status, pause)
            due, lost = time.monotonic() + pause, settings

    def check(self) -> None:
        """Raises if a child has exited."""
        for role, process in self.processes.items():
            if (code := process.poll()) is not None:
                raise exit_error(role, code)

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
            raise exit_error("verifier", verifier.returncode)


@contextmanager
def launch(
    verifier: VerifierSettings,
    drafter: DrafterSettings | None,
    *,
    in_process: bool = False,
    ranks: int = 1,
    log_level: int = logging.ERROR,
    show: Callable[[Settings, Status], None] = lambda *_: None,
) -> Iterator[Services]:
    """Enters once the drafter, if any, has attached. Raises what a child failed with."""
    services, ready = Services(), set[str]()
    with ExitStack() as children:
        if drafter and verifier.access.tls:
            # Our own drafter has no certificate that the draft port would take, nor the reverse.
            private = children.enter_context(TemporaryDirectory())
            verifier = replace(verifier, draft_socket=f"unix:{private}/draft")
        verifier = replace(verifier, awaits_drafter=bool(drafter))
        first: Settings = verifier
        if drafter and in_process:
            first, drafter = InProcess(verifier, drafter), None
        elif ranks > 1:
            rank = children.enter_context(other_ranks(verifier, ranks, services.reports))
            first = Sharded(verifier, rank)
        starting = child(first, log_level, services.reports, rank_variables(ranks))
        services.processes["verifier"] = children.enter_context(starting)
        last_drafter = children.enter_context(ExitStack())

        def start_drafter(*, follows_target: bool = True) -> None:
            if drafter:
                own = replace(
                    drafter,
                    verifiers=(verifier.draft_socket or services.addresses["--draft-port"],),
                    token=verifier.access.draft_token,
                    tls=verifier.access.tls,
                    follows_target=follows_target,
                    target_ranks=ranks,
                )
                last_drafter.close()
                process = last_drafter.enter_context(child(own, log_level, services.reports))
                services.processes["drafter"] = process

        while ready != services.processes.keys():
            settings, status = services.reports.get()
            if isinstance(status, DraftwireError):
                raise status
            show(settings, status)
            services.method = status.method or services.method
            if status.ready:
                ready.add(role_of(settings))
            if settings is first and status.addresses:
                services.addresses = status.addresses
                start_drafter(follows_target=False)
        services.restart_drafter = start_drafter
        yield services
