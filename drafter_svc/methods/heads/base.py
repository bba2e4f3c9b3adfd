"""A drafter whose KV rows are made from the target's features, one for each position."""

from abc import abstractmethod
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from drafter_svc.methods.heads.network import HeadNetwork
from drafter_svc.methods.heads.target import Target
from drafter_svc.methods.neural import NeuralDrafter, by_sequence
from drafter_svc.settings import DrafterSettings
from drafter_svc.tree.sequence import Parent, Phase, Sequence
from draftwire.backends.base import Batch, Forward, Hidden
from draftwire.backends.selection import open_backend
from draftwire.cache.pages import PageTable
from draftwire.cache.prefill import share_chunk
from draftwire.cache.span import PAGE_SIZE, Span
from draftwire.models.runner import Runner
from draftwire.protocol.speculation import FeatureNeeds
from draftwire.sampling.tree import ROOT, Tree
from draftwire.weights.loader import Weights


@dataclass
class Track:
    """Row r holds the features of position `start + r`, and is known by the token after that."""

    table: PageTable
    start: int = 0
    backlog: deque[Tensor] = field(default_factory=deque)  # the features of the rows to come
    waiting: int = 0  # how many rows those are

    def take(self, rows: int) -> list[Tensor]:
        taken, self.waiting = [], self.waiting - rows
        while rows:
            if (count := (piece := self.backlog.popleft()).shape[0]) > rows:
                self.backlog.appendleft(piece[rows:])
                piece, count = piece[:rows], rows
            taken.append(piece)
            rows -= count
        return taken


class HeadDrafter(NeuralDrafter):
    """Rows from its own predictions are always dropped: accepted ones come back as features."""

    features: FeatureNeeds

    def __init__(
        self,
        settings: DrafterSettings,
        target: Target,
        network: HeadNetwork,
        weights: Weights,
        features: FeatureNeeds,
    ) -> None:
        backend = open_backend(settings.model)
        super().__init__(backend, target.checkpoint, settings.limits)
        passes = {self.extend: len(features.layers) * target.width} | self.tree_passes(
            network.width
        )
        network.buffered_values = sum(each + network.width for each in passes.values())
        self._runner = runner = Runner(
            network,
            lambda: weights,
            settings.model,
            backend,
            draft=True,
            neighbour=target.as_neighbour,
        )
        self.network, self.features, self._tracks = network, features, dict[Sequence, Track]()
        self.pool, self.max_context = runner.pool, runner.max_context
        self.prefill_chunk, self.cache_tokens = runner.prefill_chunk, runner.pool.cache_tokens
        *_, states = [runner.prepare(*each) for each in passes.items()]
        self.prepare_choice(states, runner.max_batch)

    @abstractmethod
    def extend(self, batch: Batch) -> Hidden:
        """Makes the KV of committed rows, whose inputs are their features."""

    @abstractmethod
    def tree_passes(self, width: int) -> dict[Forward, int]:
        """Its other kinds of pass, each with the width of its inputs."""

    @abstractmethod
    def tentative_slots(self, sequence: Sequence) -> int: ...

    @abstractmethod
    def start_trees(self, sequences: list[Sequence], states: Tensor) -> None:
        """Gets the state of the last row of each sequence whose tree is about to be expanded."""

    def held_pages(self) -> int:
        return self.pool.held

    def open(self, sequence: Sequence) -> None:
        self._restart(sequence, 0)

    def take_features(self, sequence: Sequence, start: int, data: bytes | Tensor) -> None:
        track = self._tracks[sequence]
        if start != track.start + track.table.length + track.waiting:
            track.table.release()
            track = self._restart(sequence, start)
        if isinstance(data, Tensor):
            data = self._backend.upload(data)
        else:
            data = torch.frombuffer(bytearray(data), dtype=torch.bfloat16)
            data = data.view(-1, self.features.row_bytes // 2)
        track.backlog.append(data)
        track.waiting += data.shape[0]

    def can_prefill(self, sequence: Sequence) -> bool:
        return self._is_near(sequence) or self._tracks[sequence].waiting > 1

    def reserve(self, sequence: Sequence) -> bool:
        track = self._tracks[sequence]
        if track.waiting > PAGE_SIZE:  # listing the rows takes longer the more there are
            track.take(track.table.reuse(self._row_tokens(sequence)))
        rows = len(sequence.tokens) - 1 - track.start
        slots = rows + self.tentative_slots(sequence)
        return track.table.reserve(slots, in_chunks=sequence.phase is Phase.PREFILLING)

    @torch.inference_mode()
    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        shares = share_chunk(sequences, self._rows_to_prefill, self.prefill_chunk)
        if counts := {each: self.table(each).next_rows(rows) for each, rows, _ in shares if rows}:
            self._extend(counts)
        for sequence in counts:
            self.table(sequence).slide()
        return [each for each in sequences if self._is_near(each)]

    @torch.inference_mode()
    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        counts = {each: self._tracks[each].waiting for each in sequences}
        counts = {each: count for each, count in counts.items() if 0 < count == self._lag(each)}
        if counts:
            self.start_trees([*counts], self._extend(counts))
        trees = dict(zip(counts, super().draft([*counts]), strict=True))
        return [trees.get(each, Tree()) for each in sequences]

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        self._tracks[sequence].table.keep(())

    def close(self, sequence: Sequence) -> None:
        self._tracks.pop(sequence).table.release()

    def table(self, sequence: Sequence) -> PageTable:
        return self._tracks[sequence].table

    def run(self, forward: Forward, spans: list[Span], inputs: Tensor | None = None) -> Tensor:
        """The states of the spans' logit_rows."""
        return self._runner.executor.run(forward, spans, inputs).states

    def _restart(self, sequence: Sequence, start: int) -> Track:
        # The rows also depend on the tokens before their own, so those are part of the salt.
        salt = repr((sequence.cache_salt, start, sequence.tokens[: start + 1]))
        self._tracks[sequence] = track = Track(PageTable(self.pool, salt), start)
        return track

    def _rows_to_prefill(self, sequence: Sequence) -> int:
        """The last row is left for the first tree, which needs its state."""
        return max(0, len(self._row_tokens(sequence)) - self._tracks[sequence].table.length - 1)

    def _lag(self, sequence: Sequence) -> int:
        """How many rows are missing, up to the one that is known by the root."""
        track = self._tracks[sequence]
        return len(sequence.tokens) - 1 - track.start - track.table.length

    def _is_near(self, sequence: Sequence) -> bool:
        return self._lag(sequence) <= self.prefill_chunk

    def _row_tokens(self, sequence: Sequence) -> list[int]:
        """Of the rows that are made, and of those whose features are here."""
        track = self._tracks[sequence]
        first = track.start + 1
        return sequence.tokens[first : first + track.table.length + track.waiting]

    def _extend(self, counts: dict[Sequence, int]) -> Tensor:
        spans, pieces = [], []
        for sequence, count in counts.items():
            track = self._tracks[sequence]
            first = track.start + 1 + track.table.length
            spans.append(track.table.extend(sequence.tokens[first : first + count], logit_rows=1))
            pieces += track.take(count)
        return self.run(self.extend, spans, self._backend.upload(torch.cat(pieces)).float())


class RecurrentDrafter(HeadDrafter):
    """Expands a node by feeding its token, and its parent's state, back through the head."""

    @abstractmethod
    def advance(self, batch: Batch) -> Hidden:
        """From each row's input, which is its parent's state, to its own state."""

    def tree_passes(self, width: int) -> dict[Forward, int]:
        return {self.advance: width}

    def tentative_slots(self, sequence: Sequence) -> int:
        return self.limits.most_expanded(sequence.most_nodes)

    def start_trees(self, sequences: list[Sequence], states: Tensor) -> None:
        self._level = states  # the last one's
        # For each of its nodes, the row there, and the page table's number for it.
        self._places: dict[Parent, tuple[int, int]] = {
            (each, ()): (row, ROOT) for row, each in enumerate(sequences)
        }

    def states(self, parents: list[Parent]) -> Tensor:
        if not parents[0][1]:
            return self._level
        above, self._places, rows, spans = self._places, {}, list[int](), []
        for sequence, paths in by_sequence(parents):
            table, nodes = self.table(sequence), []
            for node, path in enumerate(paths, table.nodes):
                self._places[sequence, path] = len(rows), node
                row, parent = above[sequence, path[:-1]]
                rows.append(row)
                nodes.append((parent, path[-1]))
            spans.append(table.extend((), nodes, logit_rows=len(paths)))
        inputs = self._level.index_select(0, self._backend.upload(torch.tensor(rows)))
        self._level = self.run(self.advance, spans, inputs)
        return self._level
