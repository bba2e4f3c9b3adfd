"""Drafts with a smaller language model that shares the target's tokenizer."""

from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor

from drafter_svc.drafter import Drafter, Sequence
from drafter_svc.growth import Node
from drafter_svc.guessing import Levels, grow
from drafter_svc.settings import TreeLimits
from draftwire.batch import Span
from draftwire.model.runner import ModelRunner
from draftwire.pages import Move, PageTable
from draftwire.tree import ROOT, Tree


@dataclass
class _State:
    table: PageTable
    sent: list[Node] = field(default_factory=list)  # the last tree's nodes
    # The table's number for each node that the model has run. Leaves never are.
    cached: dict[Node | None, int] = field(default_factory=dict)


class ModelDrafter(Drafter):
    def __init__(self, model: ModelRunner, limits: TreeLimits) -> None:
        self.model, self._limits = model, limits
        self.tokenizer = model.checkpoint.tokenizer
        self.tokenizer_fingerprint = model.checkpoint.tokenizer_fingerprint
        self.max_context = model.max_context
        self._states: dict[Sequence, _State] = {}
        self._moves: list[list[Move]] = []  # of all rollbacks since the last pass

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
        """Runs one pass for each level, over all the sequences that are still growing."""

        def logits_of(levels: Levels) -> Tensor:
            return self._forward([self._span(*level) for level in levels.items()])

        builders = grow(self.model.device.sampler, self._limits, sequences, logits_of)
        for each, builder in zip(sequences, builders, strict=True):
            self._states[each].sent = builder.nodes()
        return [builder.tree() for builder in builders]

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        state = self._states[sequence]
        accepted = takewhile(state.cached.__contains__, (state.sent[node] for node in path))
        if moves := state.table.keep([state.cached[node] for node in accepted]):
            self._moves.append(moves)
        self._states[sequence] = _State(state.table)

    def close(self, sequence: Sequence) -> None:
        self._states.pop(sequence).table.release()

    def _tentative_slots(self, sequence: Sequence) -> int:
        return self._limits.most_expanded(sequence.budget)

    def _forward(self, spans: list[Span]) -> Tensor:
        self.model.move(self._moves)
        self._moves = []
        return self.model.forward(spans)

    def _pending(self, sequence: Sequence) -> list[int]:
        return [*map(self._known, sequence.tokens[self._states[sequence].table.length :])]

    def _known(self, token: int) -> int:
        """The target's embedding table may be padded further than ours."""
        return token if token < self.model.vocab_size else 0

    def _span(self, sequence: Sequence, level: list[Node]) -> Span:
        state = self._states[sequence]
        if level[0].parent is None:
            return state.table.extend(self._pending(sequence), logit_rows=1)
        nodes = [(state.cached.get(node.parent, ROOT), self._known(node.token)) for node in level]
        state.cached |= {node: number for number, node in enumerate(level, len(state.cached))}
        return state.table.extend((), nodes, logit_rows=len(level))
