"""What the ranks of a target say to each other, over torch.distributed."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from draftwire.distributed.rank import Rank, RankLostError
from draftwire.errors import StartupError, first_line

MEETING = timedelta(minutes=10)
FOREVER = timedelta(days=3650)  # others wait so long while rank 0 is idle, or one downloads
BEAT_SECONDS = 0.5
SILENCE = timedelta(seconds=30)  # then a rank that has not closed its sockets is lost too


class Group:
    """Every rank makes the same calls in the same order. Making it waits for them all."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        self.rank, self._on_gpu = rank, device.type == "cuda"
        with _meeting():
            dist.init_process_group(
                "gloo", timeout=MEETING, world_size=rank.count, rank=rank.index, store=_store(rank)
            )
            self._heartbeat = dist.new_group(backend="gloo", timeout=SILENCE)
            self._words = self._tensors = dist.new_group(backend="gloo", timeout=FOREVER)
        rank.has_joined = True
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        if len({*self.all_gather(device.type)}) > 1:
            raise StartupError("some ranks have a GPU and some have not: give each --device")
        if self._on_gpu:
            with _meeting():
                self._tensors = dist.new_group(backend="nccl", device_id=device)

    def all_reduce(self, share: Tensor) -> None:
        """Replaces each rank's share with their sum. A CUDA graph can hold this."""
        with self._talking():
            if self._on_gpu:
                dist.all_reduce(share, group=self._tensors)
                return
            # The order of gloo's own sum depends on a row's place, and so on the batch.
            shares = [torch.empty_like(share) for _ in range(self.rank.count)]
            dist.all_gather(shares, share, group=self._tensors)
        share.copy_(sum(shares[1:], shares[0]))

    def gather(self, own: Tensor) -> list[Tensor]:
        """Rank 0 gets every rank's, and the others get none."""
        parts = [] if self.rank.index else [torch.empty_like(own) for _ in range(self.rank.count)]
        with self._talking():
            dist.gather(own, parts or None, dst=0, group=self._tensors)
        return parts

    def broadcast(self, value: Any = None, source: int = 0) -> Any:
        """Gives all ranks the value that `source` passes, as JSON: a pickle could run code."""
        is_source = self.rank.index == source
        text = bytearray(json.dumps(value).encode() if is_source else b"")
        length = torch.tensor(len(text))
        with self._talking():
            dist.broadcast(length, source, self._words)
            text = text or bytearray(int(length))
            dist.broadcast(torch.frombuffer(text, dtype=torch.uint8), source, self._words)
        return value if is_source else json.loads(text)

    def all_gather(self, value: Any) -> list[Any]:
        """Gives all ranks every rank's value."""
        return [self.broadcast(value, source) for source in range(self.rank.count)]

    def _beat(self) -> None:
        """Finds a dead rank even while this one is idle, or is stuck in NCCL."""
        with suppress(RankLostError), self._talking():
            while True:
                dist.barrier(self._heartbeat)
                time.sleep(BEAT_SECONDS)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = f"rank {self.rank.index} lost another rank: {first_line(error)}"
            self.rank.lose(cause)
            raise RankLostError(cause) from None


@contextmanager
def _meeting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # NCCL gives the cause in its last line
        raise StartupError(f"cannot meet the other ranks: {' '.join(str(error).split())}") from None


def _store(rank: Rank) -> Any:
    if rank.port is None:
        return None
    # Left to bind by itself, the store would listen on every interface.
    return dist.TCPStore(  # type: ignore[attr-defined]  # public, but missing from torch's exports
        "127.0.0.1", rank.port, rank.count, not rank.index, MEETING, master_listen_fd=rank.listener
    )
