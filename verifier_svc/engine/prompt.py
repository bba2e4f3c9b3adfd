"""What the samples of one request share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from draftwire.sampling.guide import Grammar, Guide
from draftwire.sampling.processors import Score
from verifier_svc.engine.text import Reader, TextStream

if TYPE_CHECKING:
    from draftwire.sampling.grammar.state import GrammarState


@dataclass(eq=False)
class Prompt:
    tokens: list[int]
    guide: Guide | Grammar | None = None
    grammar: "GrammarState | None" = None  # the guide, compiled
    prediction: tuple[int, ...] = ()
    reader: Callable[[TextStream], Reader] = Reader
    # If the request asks for them: those of its tokens after the first, as prefill finds them.
    scores: list[Score] = field(default_factory=list)
    scored: int = 0  # how many of those a pass has been given
