"""Drafts with a smaller language model that shares the target's tokenizer."""

from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor

from drafter_svc.methods.base import Drafter, Sequence
from drafter_svc.settings import TreeLimits
from drafter_svc.tree.expansion import Growth, Parent
from drafter_svc.tree.logits import by_model, by_sequence
from draftwire.cache.pages import Move, PageTable
from draftwire.cache.span import Span
from draftwire.models.runner import ModelRunner
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import ROOT, Tree


@dataclass
class _State:
    table: PageTable
    cached: dict[Path, int] = field(default_factory=dict)  # the table's numbers for nodes it ran


class ModelDrafter(Drafter):
    def __init__(self, model: ModelRunner, limits: TreeLimits) -> None:
        self.model, self._limits = model, limits
        self.tokenizer = model.checkpoint.tokenizer
        self.tokenizer_fingerprint = model.checkpoint.tokenizer_fingerprint
        self.max_context, self.hardware = model.max_context, model.device.hardware
        self._growth = by_model(model.device.sampler, limits, self._logits)
        self._states: dict[Sequence, _State] = {}
        self._moves: list[list[Move]] = []  # of all rollbacks since the last pass

    def held_pages(self) -> int:
        return self.model.pool.held

    def open(self, sequence: Sequence) -> None:
        self._states[sequence] = _State(PageTable(self.model.pool, sequence.cache_salt))

    def reserve(self, sequence: Sequence) -> bool:
        table = self._states[sequence].table
        table.reuse(sequence.tokens)
        return table.reserve(len(sequence.tokens) + self._tentative_slots(sequence))

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        spans, caught_up, room = [], [], self.model.prefill_chunk
        for sequence in sequences:
            table = self._states[sequence].table
            table.reuse(sequence.tokens)  # also what the sequences before it have just taken on
            tokens = self._pending(sequence)[:-1]  # the root runs with the first tree
            if len(tokens) <= room:
                caught_up.append(sequence)
            if chunk := tokens[:room]:
                spans.append(table.extend(chunk, logit_rows=0))
                room -= len(chunk)
        if spans:
            self._forward(spans)
        return caught_up

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        return self._growth.trees(sequences)

    def ahead(self, sequence: Sequence) -> Growth | None:
        # The last tree's nodes may all have to run, and then each early tree's root.
        table, each = self._states[sequence].table, 1 + self._tentative_slots(sequence)
        nodes = table.nodes + len(sequence.tree) + sequence.early_trees * each
        fits = len(sequence.tokens) + len(sequence.tree) + sequence.budget < self.max_context
        return self._growth if fits and table.reserve(len(sequence.tokens) + nodes) else None

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        state, paths = self._states[sequence], sequence.tree.token_paths()
        accepted = takewhile(state.cached.__contains__, (paths[1 + node] for node in path))
        if moves := state.table.keep([state.cached[node] for node in accepted]):
            self._moves.append(moves)
        self._states[sequence] = _State(state.table)

    def close(self, sequence: Sequence) -> None:
        self._states.pop(sequence).table.release()

    def _tentative_slots(self, sequence: Sequence) -> int:
        return self._limits.most_expanded(sequence.most_nodes)

    def _forward(self, spans: list[Span]) -> Tensor:
        self.model.move(self._moves)
        self._moves = []
        return self.model.forward(spans)

    def _pending(self, sequence: Sequence) -> list[int]:
        return [*map(self._known, sequence.tokens[self._states[sequence].table.length :])]

    def _known(self, token: int) -> int:
        """The target's embedding table may be padded further than ours."""
        return token if token < self.model.vocab_size else 0

    def _logits(self, parents: list[Parent]) -> Tensor:
        return self._forward([self._span(*each) for each in by_sequence(parents)])

    def _span(self, sequence: Sequence, paths: list[Path]) -> Span:
        table, cached = self._states[sequence].table, self._states[sequence].cached
        # Nothing of a tree is cached if it was drafted ahead, or by lookup.
        above = {path[:depth] for path in paths for depth in range(1, len(path))} - cached.keys()
        nodes: list[tuple[int, int]] = []
        for path in filter(None, (*sorted(above), *paths)):
            cached[path] = table.nodes + len(nodes)
            nodes.append((cached.get(path[:-1], ROOT), self._known(path[-1])))
        return table.extend(self._pending(sequence), nodes, logit_rows=len(paths))
