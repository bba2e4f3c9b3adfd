"""Where an answer stands in its grammar."""

from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray


class GrammarState:
    """What it allows never changes.

    A forbidden token breaks a matcher for good, so each branch of a tree needs a copy. llguidance
    can roll back instead, but keeps its last mask cached, and may give that for another branch.
    """

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        # Why nothing can follow: the path broke the grammar, or met one of llguidance's limits.
        failure = matcher.get_error().removesuffix("<non-verbose/>")
        self.failure = failure.replace("NoExtensionBias", "no text fits it")
        self.is_complete = not self.failure and matcher.is_accepting()
        self._spell_out_special_token()

    def after(self, tokens: Iterable[int]) -> "GrammarState":
        """Copies the matcher, which takes longer the longer the answer is."""
        return self._consume(self._matcher.deep_copy(), tokens)

    def advance(self, tokens: Iterable[int]) -> "GrammarState":
        """Hands the matcher on, so that no other state can follow from this one."""
        state = self._consume(self._matcher, tokens)
        del self._matcher
        return state

    def allowed(self, width: int) -> NDArray[np.bool_]:
        """Which of the first `width` tokens can continue the text."""
        end = self._vocabulary.eos_token
        allowed = np.zeros(max(width, end), np.bool_)
        if not self.failure:
            allowed[:end] = np.unpackbits(self._bits, count=end, bitorder="little")
        return allowed[:width]

    def _consume(self, matcher: LLMatcher, tokens: Iterable[int]) -> "GrammarState":
        matcher.consume_tokens(list(tokens))
        return GrammarState(matcher, self._vocabulary)

    def _spell_out_special_token(self) -> None:
        """Where forced text spells one's name, llguidance asks for it, and would then reject it."""
        vocabulary = self._vocabulary
        allowed = self.allowed(vocabulary.eos_token)
        first = int(allowed.argmax())
        is_special = allowed[first] and vocabulary.is_special_token(first)
        if is_special and not self._matcher.deep_copy().validate_tokens([first]):
            allowed[first] = False
            byte = self._matcher.deep_copy().compute_ff_bytes()[:1]
            allowed[vocabulary.tokenize_bytes(byte)[:1]] = True
            self._bits = np.packbits(allowed, bitorder="little")
