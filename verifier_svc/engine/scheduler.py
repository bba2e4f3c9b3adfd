"""Continuous batching: which sequences run in each pass, and which rows of them."""

import time
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean

from draftwire.cache.span import Span
from verifier_svc.engine.sequence import Sequence
from verifier_svc.speculation.planner import Load


@dataclass
class Batch:
    spans: list[Span] = field(default_factory=list)
    # Those whose span reaches the root, in the order of their logits.
    decoding: list[Sequence] = field(default_factory=list)
    prefill_rows: int = 0

    @property
    def roots(self) -> list[int]:
        """For each decoding sequence, the row of its root's logits. Its nodes' rows follow."""
        return [0, *accumulate(1 + len(each.tree) for each in self.decoding)][:-1]

    @property
    def rows(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    @property
    def context(self) -> float:
        return fmean(span.committed for span in self.spans)


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own."""

    def __init__(self, *, max_batch: int, prefill_chunk: int) -> None:
        self._max_batch, self._prefill_chunk = max_batch, prefill_chunk
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.parked: set[Sequence] = set()  # paused, with no pages and no place in line
        self._last_group: set[Sequence] = set()
        self.preemptions = 0

    def add(self, *sequences: Sequence) -> None:
        self.waiting += (each for each in sequences if not each.ended)

    def end(self, sequence: Sequence) -> None:
        """Frees a finished or cancelled sequence. Ending it again does nothing."""
        if not sequence.ended:
            sequence.ended = True
            sequence.table.release()
            self._last_group.discard(sequence)
            if sequence in self.parked:
                self.parked.remove(sequence)
            else:
                (self.running if sequence in self.running else self.waiting).remove(sequence)

    def set_paused(self, sequences: list[Sequence], paused: bool) -> None:
        """Paused ones are parked after the step that they are in. They return first in line."""
        for sequence in reversed(sequences):
            sequence.paused = paused
            if sequence in self.parked and not paused:
                self.parked.remove(sequence)
                self.waiting.appendleft(sequence)

    def admit(self) -> None:
        """Finds pages for the running sequences' committed tokens, and then for waiting ones.

        A sequence that has been asked for a tree has its pages, and keeps them.
        """
        for sequence in [each for each in self.running if each.paused and not each.budget]:
            self._preempt(sequence)
        untied = [each for each in self.running if not each.budget]
        served = 0
        while served < len(untied):
            if _reserve(untied[served]):
                served += 1
            else:
                self._preempt(untied.pop())
                self.preemptions += 1
        while self.waiting and len(self.running) < self._max_batch:
            if self.waiting[0].paused:
                self.parked.add(self.waiting.popleft())
            elif _start(self.waiting[0]):
                self.running.append(self.waiting.popleft())
            else:
                break

    def load(self) -> Load:
        running = self.running
        return Load(
            sequences=len(running),
            drafted=sum(not each.request.plain for each in running),
            context=fmean([len(each.tokens) for each in running] or [0]),
            prefill_rows=min(
                self._prefill_chunk,
                sum(len(each.tokens) - each.table.length - 1 for each in running),
            ),
        )

    def next_group(self, groups: int) -> list[Sequence]:
        """All that run, or with two groups, up to half of them, from those that last sat out."""
        if groups == 1:
            return self.running
        rested = [each for each in self.running if each not in self._last_group]
        return (rested or self.running)[: -(-len(self.running) // 2)]

    def next_batch(self, group: list[Sequence]) -> Batch:
        """Every decoding sequence with its whole tree, and one chunk shared by those that prefill.

        A tree is never cut or dropped for its size, which would bias rejection sampling.
        """
        batch, room = Batch(), self._prefill_chunk
        self._last_group = set(group)
        for sequence in group:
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
            else:
                continue
            sequence.started_at = sequence.started_at or time.perf_counter()
        batch.prefill_rows = self._prefill_chunk - room
        return batch

    def _preempt(self, sequence: Sequence) -> None:
        """It resumes by prefilling what has left the cache by then, which gives the same KV."""
        sequence.table.release()
        sequence.preempted = True
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)


def _start(sequence: Sequence) -> bool:
    """Cached pages come first, since those that others hold take no room."""
    sequence.reuse_prefix()
    if not (started := _reserve(sequence)):
        sequence.table.release()
    return started


def _reserve(sequence: Sequence) -> bool:
    return sequence.table.reserve(len(sequence.tokens))
