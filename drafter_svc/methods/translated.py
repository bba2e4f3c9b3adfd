"""Drafts with a language model that has another tokenizer. Its trees hold the target's tokens."""

import math

import torch
from torch import Tensor

from drafter_svc.methods.model import ModelDrafter
from drafter_svc.methods.neural import UNFILTERED, Blocks, by_sequence
from drafter_svc.settings import PROPOSAL_TOKENS, TreeLimits
from drafter_svc.translation.dictionary import Dictionary, Vocabulary
from drafter_svc.translation.reading import Guess, Reading
from drafter_svc.tree.expansion import CandidateSource
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.models.runner import ModelRunner
from draftwire.sampling.processors import Path
from draftwire.sampling.verification import Draw, Likeliest
from draftwire.weights.checkpoint import Checkpoint

UNGUESSED = -30.0  # the logit of all other tokens, where a grammar or a bias may call for one


class TranslatedDrafter(ModelDrafter):
    """Its guesses become a row of the target's logits, so sampling settings apply as for any draft.

    Children are chosen and never drawn, so nothing that sways a guess can bias the output.
    """

    draws_children = False

    def __init__(self, model: ModelRunner, limits: TreeLimits, target: Checkpoint) -> None:
        vocabularies = (Vocabulary(e.tokenizer, e.eos_tokens) for e in (model.checkpoint, target))
        self._dictionary = Dictionary(*vocabularies)
        super().__init__(model, limits)
        self.speak_for(target)
        self._width = target.config.get_text_config(decoder=True).vocab_size
        self._readings: dict[Sequence, Reading] = {}

    def open(self, sequence: Sequence) -> None:
        super().open(sequence)
        self._readings[sequence] = Reading(self._dictionary, sequence.tokens)

    def reserve(self, sequence: Sequence) -> bool:
        self._catch_up(sequence)
        self.keep(sequence, ())
        return len(self.tokens_of(sequence)) < self.max_context and super().reserve(sequence)

    def states(self, parents: list[Parent]) -> Tensor:
        """The logits themselves. Only a sequence's best parent is worth a pass to look ahead."""
        while True:
            guesses: list[Guess] = []
            wanted: dict[Sequence, list[Path]] = {}
            needs_a_pass = False
            for sequence, paths in by_sequence(parents):
                guesses += (own := [self._readings[sequence].guess(path) for path in paths])
                if nodes := [node for each in own for node in each.wanted]:
                    wanted[sequence] = nodes
                needs_a_pass |= any(e.wanted for e in own if e is own[0] or not e.chances)
            if not needs_a_pass:
                return self._rows_of(guesses)
            self._run(wanted)

    def logits(self, states: Tensor | Blocks, parents: list[Parent]) -> Tensor:
        assert isinstance(states, Tensor)
        return states.clamp(min=UNGUESSED)

    def ahead(self, sequence: Sequence) -> CandidateSource:
        self._catch_up(sequence)
        return self

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        """Which of the draft's nodes to keep follows from the text, once that is committed."""

    def close(self, sequence: Sequence) -> None:
        del self._readings[sequence]
        super().close(sequence)

    def tokens_of(self, sequence: Sequence) -> list[int]:
        return self._readings[sequence].tokens

    def _likeliest(self, states: Tensor | Blocks, parents: list[Parent]) -> Likeliest:
        assert isinstance(states, Tensor)
        return self._likeliest_after(states, {}, parents)

    def _catch_up(self, sequence: Sequence) -> None:
        """The new root must run again, for its logits."""
        if (reading := self._readings[sequence]).is_behind:
            settled = reading.catch_up()
            self.keep(sequence, (settled[:depth] for depth in range(1, len(settled))))

    def _run(self, wanted: dict[Sequence, list[Path]]) -> None:
        """One pass. A node for which there is no room foretells nothing."""
        parents, spans = list[Parent](), []
        for sequence, own in wanted.items():
            reading, table = self._readings[sequence], self._states[sequence].table
            # The root runs only once, so its row is taken then.
            root = {()} - reading.next_probs.keys()
            nodes = sorted({*root, *self._unrun_above(sequence, own), *own})
            reading.next_probs |= {node: {} for node in nodes}
            length = len(reading.tokens)
            fits = length + max(map(len, nodes)) <= self.max_context
            if fits and table.reserve(length + table.nodes + len(nodes)):
                parents += [(sequence, node) for node in nodes]
                spans.append(self._extend(sequence, nodes, len(nodes)))
        if not spans:
            return
        found = Likeliest.of(
            self._choose(self._forward(spans), [Draw(UNFILTERED, 0)] * len(parents))
        )
        for (sequence, node), tokens, probs in zip(
            parents, *(e.tolist() for e in found), strict=True
        ):
            self._readings[sequence].next_probs[node] = {
                t: p for t, p in zip(tokens, probs, strict=True) if p
            }

    def _rows_of(self, guesses: list[Guess]) -> Tensor:
        places, logits = [], []
        for row, (chances, _) in enumerate(guesses):
            for token in sorted(chances, key=chances.__getitem__)[-PROPOSAL_TOKENS:]:
                if token < self._width:
                    places.append(row * self._width + token)
                    logits.append(math.log(chances[token]))
        rows = torch.full((len(guesses) * self._width,), -math.inf, device=self._backend.device)
        at, values = map(
            self._backend.upload, (torch.tensor(places, dtype=torch.int64), torch.tensor(logits))
        )
        return rows.index_copy_(0, at, values).view(len(guesses), -1)
