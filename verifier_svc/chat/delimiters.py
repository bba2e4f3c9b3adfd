"""The added tokens of a vocabulary, as far as a format gives them a meaning."""

import json
import re
from collections.abc import Iterable
from typing import Any


class Delimiters:
    def __init__(self, tokenizer: Any, format_data: object) -> None:
        """A delimiter is an added token whose text is in the data, in a pattern or as it is."""
        data = json.dumps(format_data, ensure_ascii=False).replace("\\", "")
        added = tokenizer.added_tokens_decoder
        self.texts: dict[int, str] = {
            token: each.content
            for token, each in added.items()
            if len(each.content.strip()) > 1 and not each.content.isalnum() and each.content in data
        }
        self.tokens = {text: token for token, text in self.texts.items()}
        # These have text as any token does, but llguidance lets no pattern match them.
        self.ordinary: list[int] = [token for token, each in added.items() if not each.special]
        self._any = any_of(self.tokens)

    def split(self, text: str) -> list[int | str]:
        """The delimiters in it as tokens, and the text between them."""
        return [self.tokens.get(each, each) for each in self._any.split(text) if each]


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """One group that matches any of the words, and the longest where several do."""
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
