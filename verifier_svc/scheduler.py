"""Continuous batching: which sequences run in each pass, and which rows of them."""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate

from draftwire.batch import Span
from verifier_svc.sequence import Sequence


@dataclass(frozen=True)
class Batch:
    spans: list[Span]
    decoding: list[Sequence]  # those whose span reaches the root, in the order of their logits

    @property
    def roots(self) -> list[int]:
        """For each decoding sequence, the row of its root's logits. Its nodes' rows follow."""
        return [0, *accumulate(1 + len(each.tree) for each in self.decoding)][:-1]


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own."""

    def __init__(self, *, max_batch: int, prefill_chunk: int) -> None:
        self._max_batch, self._prefill_chunk = max_batch, prefill_chunk
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, *sequences: Sequence) -> None:
        self.waiting += sequences

    def end(self, sequence: Sequence) -> None:
        """Frees a finished or cancelled sequence. Ending it again does nothing."""
        if not sequence.ended:
            sequence.ended = True
            sequence.table.release()
            (self.running if sequence in self.running else self.waiting).remove(sequence)

    def admit(self) -> None:
        """Finds pages for the running sequences' committed tokens, and then for waiting ones.

        Call it after a step and before trees are asked for, so that it preempts none with a tree.
        """
        served = 0
        while served < len(self.running):
            if _reserve(self.running[served]):
                served += 1
            else:
                self._preempt(self.running.pop())
        while self.waiting and len(self.running) < self._max_batch and _start(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    def next_batch(self) -> Batch:
        """Every decoding sequence with its whole tree, and one chunk shared by those that prefill.

        A tree is never cut or dropped for its size, which would bias rejection sampling.
        """
        batch, room = Batch([], []), self._prefill_chunk
        for sequence in self.running:
            sequence.reuse_prefix()  # also what the sequences before it have just taken on
            tokens, tree = sequence.pending, sequence.tree
            if len(tokens) - 1 <= room:
                nodes = zip(tree.parents, tree.tokens, strict=True)
                batch.spans.append(sequence.table.extend(tokens, nodes, logit_rows=1 + len(tree)))
                batch.decoding.append(sequence)
                room -= len(tokens) - 1
            elif room:
                batch.spans.append(sequence.table.extend(tokens[:room], logit_rows=0))
                room = 0
        return batch

    def _preempt(self, sequence: Sequence) -> None:
        """It resumes by prefilling what has left the cache by then, which gives the same KV."""
        sequence.table.release()
        sequence.preempted = True
        self.waiting.appendleft(sequence)


def _start(sequence: Sequence) -> bool:
    """Cached pages come first, since those that others hold take no room."""
    sequence.reuse_prefix()
    if not (started := _reserve(sequence)):
        sequence.table.release()
    return started


def _reserve(sequence: Sequence) -> bool:
    return sequence.table.reserve(len(sequence.tokens))
