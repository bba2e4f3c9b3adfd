"""What all neural methods share: from a draft's states to its likeliest tokens."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from drafter_svc.methods.base import Drafter
from drafter_svc.methods.candidates import candidates_from
from drafter_svc.settings import PROPOSAL_TOKENS, TreeLimits
from drafter_svc.tree.builder import Candidates
from drafter_svc.tree.expansion import expand_trees
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.backends.base import Backend
from draftwire.sampling.logits import MOST_PROCESSED, processed_rows
from draftwire.sampling.processors import Path, RowProcessors
from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import Tree
from draftwire.sampling.verification import Draw, Likeliest
from draftwire.weights.checkpoint import Checkpoint

UNFILTERED = Sampling()
SPARE_CANDIDATES = 4  # beyond the children: they are learned from, and drafted ahead for


@dataclass
class Blocks:
    """Of a method that drafts a block in one pass: all the nodes of a depth share one row.

    So the rows' logits, or their likeliest tokens, are found once for the whole tree.
    """

    states: Tensor
    rows: dict[tuple[Sequence, int], int]  # by sequence and depth
    logits: Tensor | None = None
    likeliest: Likeliest | None = None

    @classmethod
    def of(cls, states: Tensor, depths: dict[Sequence, int]) -> "Blocks":
        places = ((each, depth) for each, count in depths.items() for depth in range(count))
        return cls(states, {place: row for row, place in enumerate(places)})

    def rows_of(self, parents: list[Parent]) -> list[int]:
        return [self.rows[each, len(path)] for each, path in parents]


class NeuralDrafter(Drafter):
    """A method that gives a row of logits for each node that is expanded."""

    levels_are_free = False
    draws_children = True  # for a request that is neither greedy nor seeded

    def __init__(self, backend: Backend, checkpoint: Checkpoint, limits: TreeLimits) -> None:
        """The checkpoint is the one whose tokenizer it uses."""
        self.limits, self._backend, self.hardware = limits, backend, backend.hardware
        self.speak_for(checkpoint)

    def speak_for(self, checkpoint: Checkpoint) -> None:
        """Its trees hold the tokens of this checkpoint."""
        self.tokenizer = checkpoint.tokenizer
        self.tokenizer_fingerprint = checkpoint.tokenizer_fingerprint

    @abstractmethod
    def states(self, parents: list[Parent]) -> Tensor | Blocks:
        """A row for each parent. All are of one level, or of the trees drafted ahead."""

    @abstractmethod
    def project(self, states: Tensor) -> Tensor:
        """Gives their logits."""

    @torch.inference_mode()
    def prepare_choice(self, trial: Tensor, max_batch: int) -> None:
        """Ends start-up. `trial` holds the states of any pass."""
        self._width = self.project(trial).shape[1]
        self._choose = self._backend.sampler.chooser(
            self.project, trial, PROPOSAL_TOKENS, max_batch
        )

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        return expand_trees(self, sequences)

    @torch.inference_mode()
    def candidates(self, parents: list[Parent]) -> list[Candidates]:
        # Embedding tables are padded to different sizes, and the target's may be the smaller.
        sequences = dict.fromkeys(each for each, _ in parents)
        width = min(self._width, *(each.target.vocab_size for each in sequences))
        active = {each for each in sequences if each.processor.active}
        states = self.states(parents)
        processors = {
            row: each.processor.for_row(path, width)
            for row, (each, path) in enumerate(parents)
            if each in active
        }
        if processors or width < self._width:
            logits = self.logits(states, parents)[:, :width]
            likeliest = self._likeliest_after(logits, processors, parents)
        else:
            likeliest = self._likeliest(states, parents)
        ranked = self.limits.max_children + SPARE_CANDIDATES
        return candidates_from(
            likeliest, parents, processors, draws=self.draws_children, ranked=ranked
        )

    def logits(self, states: Tensor | Blocks, parents: list[Parent]) -> Tensor:
        """One row for each parent."""
        if isinstance(states, Tensor):
            return self.project(states)
        if states.logits is None:
            states.logits = self.project(states.states)
        rows = self._backend.upload(torch.tensor(states.rows_of(parents)))
        return states.logits.index_select(0, rows)

    def _likeliest(self, states: Tensor | Blocks, parents: list[Parent]) -> Likeliest:
        """On a GPU, this is one replay of a graph."""
        if isinstance(states, Tensor):
            return Likeliest.of(self._choose(states, _draws(parents)))
        if states.likeliest is None:
            draws = [_draw(*place) for place in states.rows]
            states.likeliest = Likeliest.of(self._choose(states.states, draws))
        return states.likeliest.take(states.rows_of(parents))

    def _likeliest_after(
        self, logits: Tensor, processors: dict[int, RowProcessors], parents: list[Parent]
    ) -> Likeliest:
        """The results of processed rows are read in one copy with the others, and replace them."""
        sampler, draws, found = self._backend.sampler, _draws(parents), []
        for first in range(0, len(processors), MOST_PROCESSED):
            some = [*processors.items()][first : first + MOST_PROCESSED]
            own = processed_rows(logits, dict(some), self._backend.upload)
            found.append(sampler.likeliest(own, [draws[row] for row, _ in some], PROPOSAL_TOKENS))
        if len(processors) < len(parents):
            found.append(sampler.likeliest(logits, draws, PROPOSAL_TOKENS))
        rows = np.arange(len(parents)) + len(processors)
        rows[[*processors]] = range(len(processors))
        return Likeliest.of(torch.cat(found)).take(rows.tolist())


def by_sequence(parents: list[Parent]) -> Iterator[tuple[Sequence, list[Path]]]:
    for sequence, own in groupby(parents, lambda parent: parent[0]):
        yield sequence, [path for _, path in own]


def _draws(parents: list[Parent]) -> list[Draw]:
    places = [(sequence, len(path)) for sequence, path in parents]
    draws = {place: _draw(*place) for place in dict.fromkeys(places)}
    return [draws[place] for place in places]


def _draw(sequence: Sequence, depth: int) -> Draw:
    rules = sequence.rules
    # A greedy distribution is all or nothing, so confidence is read at temperature 1.
    sampling = UNFILTERED if rules.sampling.greedy else rules.sampling
    return Draw(sampling, len(sequence.tokens) + depth, sample_index=rules.sample_index)
