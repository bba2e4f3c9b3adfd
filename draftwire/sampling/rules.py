"""All that decides a sequence's next token, apart from the model and the tokens so far."""

from dataclasses import dataclass, field

from draftwire.sampling.guide import Grammar, Guide
from draftwire.sampling.settings import Sampling


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The verifier holds the target to these, and a drafter follows them so as to draft well."""

    sampling: Sampling = field(default_factory=Sampling)
    sample_index: int = 0
    guide: Guide | Grammar | None = None
    end_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
