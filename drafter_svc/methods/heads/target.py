"""The model that a head drafts for, and the tables that a head may borrow from it."""

from dataclasses import replace

import torch

from draftwire.models.causal import CausalModel
from draftwire.models.memory import Neighbour
from draftwire.models.operations import Linear
from draftwire.protocol.speculation import FeatureNeeds
from draftwire.settings import Dtype, ModelSettings
from draftwire.weights.checkpoint import Checkpoint
from draftwire.weights.formats import Format, held_dtype
from draftwire.weights.loader import Cut, Weights


class Target:
    """Only the files with the tensors that are borrowed are fetched."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        with self.checkpoint.reading():
            self.model = model = CausalModel(self.checkpoint.config)
        self.layers, self.width, self.vocab_size = len(model.layers), model.width, model.vocab_size

    @classmethod
    def of(cls, settings: ModelSettings) -> "Target":
        return cls(Checkpoint(settings.name, settings.revision))

    def is_quantised(self) -> bool:
        """A GGUF file may hold plain 16-bit weights."""
        if not self.checkpoint.gguf:
            return self.checkpoint.is_quantised
        return Weights(lambda _: None).add(self.checkpoint, self.model.naming).has_quantised_gguf

    def held(self, asked: Dtype) -> Format:
        return Format(held_dtype(asked, self.checkpoint.dtype or torch.bfloat16))

    def held_bytes(self, asked: Dtype = Dtype.AUTO) -> int:
        """A quantised weight is taken to need a byte, which is about the most that it can."""
        is_quantised = self.is_quantised()
        return self.model.held_bytes(Format(torch.uint8) if is_quantised else self.held(asked))

    def as_neighbour(self) -> Neighbour:
        return Neighbour(self.held_bytes())

    def needs(self, layers: list[int] | tuple[int, ...]) -> FeatureNeeds:
        """For the residual stream after so many layers."""
        if not all(0 <= layer <= self.layers for layer in layers):
            raise ValueError(
                f"it needs the states after {list(layers)} layers,"
                f" and {self.checkpoint.name} has {self.layers}"
            )
        return FeatureNeeds(tuple(layers), self.layers, self.width)

    def require(self, what: str, drafts: object, targets: object) -> None:
        if drafts != targets:
            raise ValueError(
                f"it was made for another target: its {what} is {drafts},"
                f" and that of {self.checkpoint.name} is {targets}"
            )

    def lend(self, table: Linear, to: Linear, weights: Weights, ids: list[int] | None) -> None:
        """Has a head's matrix read one of our tables, or the rows of some tokens in it."""
        self.require("hidden size", to.stored.shape[1], self.width)
        with self.checkpoint.reading():
            for name in (table.stored.name, *table.stored.tied_to):
                if name not in weights:
                    weights.add(self.checkpoint, self.model.naming, name.__eq__)
                if name in weights:
                    break
            to.own_dtype = weights.dtype([table.stored])
        cut = Cut(0, tuple(range(each, each + 1) for each in ids)) if ids else None
        to.stored = replace(table.stored, cut=cut)
