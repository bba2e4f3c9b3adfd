"""Finds or starts the processes of `draftwire verifier --tensor-parallel`."""

import logging
import os
import queue
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import psutil

from draftwire.distributed.rank import Rank
from draftwire.errors import DraftwireError, StartupError
from draftwire.serving.hardware import own_cores
from draftwire.settings import require_range
from draftwire_cli.launcher import Reports, child
from verifier_svc.settings import VerifierSettings
from verifier_svc.sharded import Sharded

TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # in the order of Rank's fields


@contextmanager
def own_part(settings: VerifierSettings, count: int) -> Iterator[VerifierSettings | Sharded]:
    """What this process is to run. Unless torchrun has started the other ranks, this does."""
    require_range("--tensor-parallel", count, 1, 1024)
    if os.environ.keys() >= {*TORCHRUN}:
        index, started, local_index, local_count = (int(os.environ[each]) for each in TORCHRUN)
        if started != count:
            raise StartupError(
                f"--tensor-parallel is {count}, and torchrun started {started} ranks"
            )
        rank = Rank(index, count, local_index, local_count)
        yield Sharded(settings, rank) if count > 1 else settings
    elif count > 1:
        with _local_ranks(settings, count) as rank:
            yield Sharded(settings, rank)
    else:
        yield settings


@contextmanager
def _local_ranks(settings: VerifierSettings, count: int) -> Iterator[Rank]:
    cores = psutil.cpu_count(logical=False) or 1
    threads = min(cores, len(own_cores()) or cores) // count
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
    # Ranks take each other on trust, so their sockets stay on loopback, which is interface 1.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_indextoname(1))
    listener = socket.create_server(("127.0.0.1", 0))
    first = Rank(0, count, 0, count, listener.getsockname()[1], listener.detach())
    reports: Reports = queue.SimpleQueue()

    def listen() -> None:
        while True:
            other, status = reports.get()
            if isinstance(other, Sharded) and isinstance(status, DraftwireError):
                first.lose(f"rank {other.rank.index}: {status}")

    with ExitStack() as children:
        for index in range(1, count):
            rank = replace(first, index=index, local_index=index, listener=None)
            process = children.enter_context(
                child(Sharded(settings, rank), logging.WARNING, reports)
            )
            children.callback(process.kill)  # it has nothing to save, and may be stuck
        threading.Thread(target=listen, daemon=True).start()
        yield first
