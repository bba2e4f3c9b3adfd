"""Finds or starts the processes of `--tensor-parallel`."""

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
from draftwire.serving.cgroups import usable_cores
from draftwire_cli.children import Reports, child
from verifier_svc.settings import VerifierSettings
from verifier_svc.sharded import Sharded

TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # in the order of Rank's fields


@contextmanager
def own_part(settings: VerifierSettings, count: int) -> Iterator[VerifierSettings | Sharded]:
    """What this process is to run. Unless torchrun has started the other ranks, this does."""
    if os.environ.keys() >= {*TORCHRUN}:
        index, started, local_index, local_count = (int(os.environ[each]) for each in TORCHRUN)
        if started != count:
            raise StartupError(
                f"--tensor-parallel is {count}, and torchrun started {started} ranks"
            )
        rank = Rank(index, count, local_index, local_count)
        yield Sharded(settings, rank) if count > 1 else settings
    elif count > 1:
        os.environ.update(rank_variables(count) | dict(os.environ))
        reports: Reports = queue.SimpleQueue()
        with other_ranks(settings, count, reports) as rank:
            threading.Thread(target=_watch, args=(rank, reports), daemon=True).start()
            yield Sharded(settings, rank)
    else:
        yield settings


def rank_variables(count: int) -> dict[str, str]:
    """The environment of each of so many ranks on this machine, where the user has not set it."""
    if count == 1:
        return {}
    cores = min(psutil.cpu_count(logical=False) or 1, usable_cores())
    # Ranks take each other on trust, so their sockets stay on loopback, which is interface 1.
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
    return loopback | {"OMP_NUM_THREADS": str(max(1, cores // count))}


@contextmanager
def other_ranks(settings: VerifierSettings, count: int, reports: Reports) -> Iterator[Rank]:
    """Starts all but rank 0, and gives that one's place."""
    listener = socket.create_server(("127.0.0.1", 0))
    first = Rank(0, count, 0, count, listener.getsockname()[1], listener.detach())
    with ExitStack() as children:
        for index in range(1, count):
            rank = replace(first, index=index, local_index=index, listener=None)
            process = children.enter_context(
                child(Sharded(settings, rank), logging.WARNING, reports, rank_variables(count))
            )
            children.callback(process.kill)  # it has nothing to save, and may be stuck
        yield first


def _watch(first: Rank, reports: Reports) -> None:
    while True:
        other, status = reports.get()
        if isinstance(other, Sharded) and isinstance(status, DraftwireError):
            first.lose(f"rank {other.rank.index}: {status}")
