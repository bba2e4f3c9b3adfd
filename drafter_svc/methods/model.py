"""Drafts with a language model that shares the target's tokens: a smaller one, or its own copy."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor

from drafter_svc.methods.neural import Blocks, NeuralDrafter, by_sequence
from drafter_svc.settings import TreeLimits
from drafter_svc.tree.expansion import CandidateSource
from drafter_svc.tree.sequence import Parent, Phase, Sequence
from draftwire.cache.pages import Move, PageTable
from draftwire.cache.prefill import share_chunk
from draftwire.cache.span import Span
from draftwire.models.runner import ModelRunner
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import ROOT


@dataclass
class _State:
    table: PageTable
    cached: dict[Path, int] = field(default_factory=dict)  # the table's numbers for nodes it ran


class ModelDrafter(NeuralDrafter):
    def __init__(self, model: ModelRunner, limits: TreeLimits) -> None:
        super().__init__(model.backend, model.checkpoint, limits)
        self.model, self.max_context = model, model.max_context
        self.cache_tokens = model.pool.cache_tokens
        self._states: dict[Sequence, _State] = {}
        self._moves: list[list[Move]] = []  # of all rollbacks since the last pass
        self.prepare_choice(model.trial, model.max_batch)

    def held_pages(self) -> int:
        return self.model.pool.held

    def open(self, sequence: Sequence) -> None:
        self._states[sequence] = _State(PageTable(self.model.pool, sequence.cache_salt))

    def reserve(self, sequence: Sequence) -> bool:
        table, tokens = self.table(sequence), self.tokens_of(sequence)
        table.reuse(tokens)
        slots = len(tokens) + self._tentative_slots(sequence)
        return table.reserve(slots, in_chunks=sequence.phase is Phase.PREFILLING)

    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        spans, ready, chunk = [], [], self.model.prefill_chunk
        for sequence, share, _ in share_chunk(sequences, self._rows_to_prefill, chunk):
            table = self.table(sequence)
            if rows := table.next_rows(share):
                spans.append(table.extend(self._pending(sequence)[:rows], logit_rows=0))
            if table.length == len(self.tokens_of(sequence)) - 1:
                ready.append(sequence)
        if spans:
            self._forward(spans)
        for sequence in sequences:
            self.table(sequence).slide()
        return ready

    def states(self, parents: list[Parent]) -> Tensor | Blocks:
        return self._forward([self._span(*each) for each in by_sequence(parents)])

    def project(self, states: Tensor) -> Tensor:
        return self.model.passes.logits(states)

    def ahead(self, sequence: Sequence) -> CandidateSource | None:
        # The last tree's nodes may all have to run, and then each early tree's root.
        table, each = self.table(sequence), 1 + self._tentative_slots(sequence)
        nodes = table.nodes + len(sequence.tree) + sequence.early_trees * each
        fits = len(sequence.tokens) + len(sequence.tree) + sequence.budget < self.max_context
        return self if fits and table.reserve(len(sequence.tokens) + nodes) else None

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        paths = sequence.tree.token_paths()
        self.keep(sequence, (paths[1 + node] for node in path))

    def keep(self, sequence: Sequence, branch: Iterable[Path]) -> None:
        """Commits the nodes of a branch as far as they have run, and frees all others."""
        state = self._states[sequence]
        accepted = takewhile(state.cached.__contains__, branch)
        if moves := state.table.keep([state.cached[node] for node in accepted]):
            self._moves.append(moves)
        self._states[sequence] = _State(state.table)

    def close(self, sequence: Sequence) -> None:
        self._states.pop(sequence).table.release()

    def table(self, sequence: Sequence) -> PageTable:
        return self._states[sequence].table

    def tokens_of(self, sequence: Sequence) -> list[int]:
        """The committed ones, as the draft reads them."""
        return sequence.tokens

    def _rows_to_prefill(self, sequence: Sequence) -> int:
        """The root is left to run with the first tree."""
        table, tokens = self.table(sequence), self.tokens_of(sequence)
        table.reuse(tokens)
        return len(tokens) - table.length - 1

    def _tentative_slots(self, sequence: Sequence) -> int:
        return self.limits.most_expanded(sequence.most_nodes)

    def _forward(self, spans: list[Span]) -> Tensor:
        self._make_moves()
        return self.model.states(spans)

    def _make_moves(self) -> None:
        self.model.move(self._moves)
        self._moves = []

    def _pending(self, sequence: Sequence) -> list[int]:
        return [*map(self._known, self.tokens_of(sequence)[self.table(sequence).length :])]

    def _known(self, token: int) -> int:
        """The target's embedding table may be padded further than ours."""
        return token if token < self.model.vocab_size else 0

    def _span(self, sequence: Sequence, paths: list[Path]) -> Span:
        """Nothing of a tree has run if it was drafted ahead, or by lookup."""
        return self._extend(
            sequence, [*sorted(self._unrun_above(sequence, paths)), *paths], len(paths)
        )

    def _unrun_above(self, sequence: Sequence, paths: list[Path]) -> set[Path]:
        above = {path[:depth] for path in paths for depth in range(1, len(path))}
        return above - self._states[sequence].cached.keys()

    def _extend(self, sequence: Sequence, paths: list[Path], logit_rows: int) -> Span:
        """Parents come before their children."""
        table, cached = self.table(sequence), self._states[sequence].cached
        nodes: list[tuple[int, int]] = []
        for path in filter(None, paths):
            cached[path] = table.nodes + len(nodes)
            nodes.append((cached.get(path[:-1], ROOT), self._known(path[-1])))
        return table.extend(self._pending(sequence), nodes, logit_rows=logit_rows)
