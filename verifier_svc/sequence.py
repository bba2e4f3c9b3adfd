"""One request's state inside the verifier."""

from collections.abc import Callable
from dataclasses import dataclass, field

from draftwire.errors import RequestError
from draftwire.generation import FinishReason, Usage
from draftwire.pages import PageTable
from draftwire.sampling import Sampling
from draftwire.tree import Tree


@dataclass(frozen=True)
class Progress:
    """The tokens that one step committed. The first `accepted` came from the draft."""

    tokens: tuple[int, ...]
    accepted: int
    finish_reason: FinishReason | None
    usage: Usage


@dataclass(eq=False)
class Sequence:
    """`tokens` is committed and `tree` is tentative, so rollback drops the tree."""

    tokens: list[int]
    max_length: int
    sampling: Sampling
    eos_tokens: frozenset[int]
    plain: bool
    key: int  # the randomness of an unseeded request, which no drafter may learn
    table: PageTable
    emit: Callable[[Progress | RequestError], object]
    usage: Usage
    tree: Tree = field(default_factory=Tree)
    last_path: tuple[int, ...] = ()
    ended: bool = False

    @property
    def pending(self) -> list[int]:
        """The committed tokens that have no KV yet: the root, or the rest of a prefill."""
        return self.tokens[self.table.length :]

    @property
    def useful_nodes(self) -> int:
        """The longest path that could still be used: every step adds a token of its own."""
        return self.max_length - len(self.tokens) - 1

    def commit(self, path: tuple[int, ...], token: int) -> Progress:
        """Appends the accepted path and the target's token, as far as the answer goes."""
        start = len(self.tokens)
        reason: FinishReason | None = None
        for each in (*(self.tree.tokens[node] for node in path), token):
            self.tokens.append(each)
            if each in self.eos_tokens or len(self.tokens) == self.max_length:
                reason = "stop" if each in self.eos_tokens else "length"
                break
        tokens = tuple(self.tokens[start:])
        accepted = min(len(path), len(tokens))
        self.usage += Usage(
            completion_tokens=len(tokens),
            steps=1,
            draft_tokens=len(self.tree),
            accepted_tokens=accepted,
            drafted_steps=1 if self.tree else 0,
        )
        self.tree, self.last_path = Tree(), path
        return Progress(tokens, accepted, reason, self.usage)
