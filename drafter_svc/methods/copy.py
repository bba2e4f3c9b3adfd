"""`self`: a rounded copy of the target, which takes the target's own KV where that is sent."""

from collections import deque

import torch
from torch import Tensor

from drafter_svc.methods.model import ModelDrafter
from drafter_svc.methods.neural import Blocks
from drafter_svc.settings import TreeLimits
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.models.runner import ModelRunner


class CopyDrafter(ModelDrafter):
    """It runs only the tokens whose KV has not come, and that KV replaces its own when it does.

    So it needs no prefill, and its rounding errors do not build up along the sequence.
    """

    def __init__(self, model: ModelRunner, limits: TreeLimits) -> None:
        super().__init__(model, limits)
        self.kv = model.kv_format
        self._backlogs: dict[Sequence, deque[tuple[int, Tensor]]] = {}  # by first position

    def open(self, sequence: Sequence) -> None:
        super().open(sequence)
        self._backlogs[sequence] = deque()

    def take_features(self, sequence: Sequence, start: int, data: bytes | Tensor) -> None:
        """They come before the verdict that commits their tokens, so they must wait."""
        assert self.kv, "it asked for them"
        if not isinstance(data, Tensor):
            data = torch.frombuffer(bytearray(data), dtype=torch.bfloat16)
        self._backlogs[sequence].append((start, data.view(-1, self.kv.row_bytes // 2)))

    def can_prefill(self, sequence: Sequence) -> bool:
        if not self._is_fed(sequence):
            return True
        self.table(sequence).reuse(sequence.tokens)
        return bool(self._backlogs[sequence]) or self._is_near(sequence)

    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            self._store(sequence)
        ready = super().prefill(sequences)
        return [e for e in sequences if e in ready or (self._is_fed(e) and self._is_near(e))]

    def states(self, parents: list[Parent]) -> Tensor | Blocks:
        for sequence, _ in parents:
            self._store(sequence)
        return super().states(parents)

    def close(self, sequence: Sequence) -> None:
        super().close(sequence)
        del self._backlogs[sequence]

    def _rows_to_prefill(self, sequence: Sequence) -> int:
        """If it is fed, only those before the KV that has come, and none if it is near."""
        rows, backlog = super()._rows_to_prefill(sequence), self._backlogs[sequence]
        if not self._is_fed(sequence):
            return rows
        if not backlog or self._is_near(sequence):
            return 0
        return max(0, min(rows, backlog[0][0] - self.table(sequence).length))

    def _is_fed(self, sequence: Sequence) -> bool:
        return bool(self.kv) and self.kv == sequence.target.kv

    def _is_near(self, sequence: Sequence) -> bool:
        """Whether a tree's first pass could run all that it lacks, should no more KV come."""
        return len(sequence.tokens) - self.table(sequence).length <= self.model.prefill_chunk

    def _store(self, sequence: Sequence) -> None:
        """Writes the KV that follows on from its own, up to the root. Its slots are reserved."""
        table, backlog = self.table(sequence), self._backlogs[sequence]
        if table.nodes or not self._is_fed(sequence):
            return
        table.reuse(sequence.tokens)  # what came for another sequence may have been stored since
        root = len(sequence.tokens) - 1
        while backlog and backlog[0][0] <= min(table.length, root - 1):
            start, rows = backlog.popleft()
            if (end := start + len(rows)) > root:
                backlog.appendleft((root, rows[root - start :]))
                end = root
            self._make_moves()
            table.extend(self._pending(sequence)[: max(0, end - table.length)], logit_rows=0)
            assert self.model.executor.kv_rows, "it has a format"
            self.model.executor.kv_rows.write((table.pages, range(start, end)), rows[: end - start])
