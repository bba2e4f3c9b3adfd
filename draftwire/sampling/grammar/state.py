"""Where an answer stands in its grammar."""

from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray


class GrammarState:
    """It never changes. A forbidden token breaks a matcher for good, so each state has its own."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        # Why nothing can follow: the path broke the grammar, or met one of llguidance's limits.
        failure = matcher.get_error().removesuffix("<non-verbose/>")
        self.failure = failure.replace("NoExtensionBias", "no text fits it")
        self.is_complete = not self.failure and matcher.is_accepting()

    def after(self, tokens: Iterable[int]) -> "GrammarState":
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(tokens))
        return GrammarState(matcher, self._vocabulary)

    def allowed(self, width: int) -> NDArray[np.bool_]:
        """Which of the first `width` tokens can continue the text."""
        vocabulary, end = self._vocabulary, self._vocabulary.eos_token
        allowed = np.zeros(max(width, end), np.bool_)
        if not self.failure:
            allowed[:end] = np.unpackbits(self._bits, count=end, bitorder="little")
        # Where forced text spells a special token's name, llguidance asks for that token, and
        # would then reject it.
        first = int(allowed.argmax())
        if allowed[first] and vocabulary.is_special_token(first):
            allowed[first] = False
            byte = self._matcher.deep_copy().compute_ff_bytes()[:1]
            allowed[vocabulary.tokenize_bytes(byte)[:1]] = True
        return allowed[:width]
