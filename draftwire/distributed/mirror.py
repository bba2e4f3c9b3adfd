"""Rank 0 schedules, and the other ranks repeat each call that it makes of its model."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from draftwire.backends.base import Backend, Capacity, Model
from draftwire.cache.pages import Move
from draftwire.cache.span import Span
from draftwire.distributed.group import Group


class Leader(Model):
    def __init__(self, model: Model, group: Group) -> None:
        self._model, self._group = model, group
        self._moves: list[Sequence[Sequence[Move]]] = []  # they ride with the next call

    def tap(self, taps: tuple[int, ...]) -> None:
        """Every rank has the same states. But a GPU records its graphs anew, which takes all."""
        self._broadcast("tap", taps)
        self._model.tap(taps)
        self.taps = taps

    def allocate(self, capacity: Capacity) -> None:
        self._broadcast("allocate", vars(capacity))
        self._model.allocate(capacity)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        self._broadcast(
            "forward", [(e.pages, e.tokens, e.start, e.branches, e.logit_rows) for e in spans]
        )
        logits = self._model.forward(spans)
        if self.taps:
            self.features = self._model.features
        return logits

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        self._moves.append(paths)
        self._model.move(paths)

    def _broadcast(self, method: str, argument: object) -> None:
        self._group.broadcast([self._moves, method, argument])
        self._moves = []


def follow(model: Model, device: Backend, group: Group) -> NoReturn:
    while True:
        moves, method, argument = group.broadcast()
        for paths in moves:
            model.move(_tuples(paths))
        match method:
            case "tap":
                model.tap(tuple(argument))
            case "allocate":
                model.allocate(Capacity(**argument))
            case "forward":
                with torch.inference_mode():
                    model.forward([Span(*_tuples(each)) for each in argument])
                device.synchronize()  # or a fault of this GPU would only show as a hang of rank 0


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
