"""Turns guides into grammars, on threads of its own, so that no stream waits for another's."""

import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from draftwire.errors import RequestError, first_line
from draftwire.sampling.grammar.schema import read_schema, spaced
from draftwire.sampling.grammar.state import GrammarState
from draftwire.sampling.guide import Grammar, Guide

CACHED_GRAMMARS = 64
TRIAL_SECONDS = 30
MOST_ALTERNATIVES = 20_000  # that the parser may hold open at one place; an optional property is 4
ERROR_LENGTH = 400  # llguidance quotes the grammar, and a gRPC status must stay small
# Stands for every end token, since those differ by request.
END = "<|the grammar's end|>"


class GrammarCompiler:
    def __init__(self, tokenizer: Any, *, trusted: bool = False) -> None:
        """Takes about a second. `trusted` guides have compiled elsewhere, and need no trial."""
        self._trusted, self._threads = trusted, ThreadPoolExecutor(thread_name_prefix="grammar")
        self._recent: dict[Guide | Grammar, Future[GrammarState]] = {}  # the latest last
        self._vocabulary: LLTokenizer | str  # or why llguidance cannot read the tokenizer
        try:
            backend = copy(tokenizer.backend_tokenizer)
            backend.no_padding()
            backend.no_truncation()
            backend.add_special_tokens([END])
            self._vocabulary = LLTokenizer(backend.to_str(), eos_token=backend.token_to_id(END))
        except (AttributeError, ValueError) as error:
            self._vocabulary = first_line(error)

    def compile(self, guide: Guide | Grammar) -> Future[GrammarState]:
        """Gives the state before the first token, or fails with RequestError.

        Call it from one thread. Equal guides share their future, so do not cancel that.
        """
        known = self._recent.pop(guide, None)
        if not known or (known.done() and known.exception()):
            known = self._threads.submit(self._compile, guide)
        self._recent[guide] = known
        if len(self._recent) > CACHED_GRAMMARS:
            del self._recent[next(iter(self._recent))]
        return known

    def _compile(self, guide: Guide | Grammar) -> GrammarState:
        if isinstance(self._vocabulary, str):
            raise RequestError(f"this model's tokenizer cannot be guided: {self._vocabulary}")
        source = _source(guide)
        if not (fault := None if self._trusted else _trial(source)):
            limits = LLParserLimits(max_items_in_row=MOST_ALTERNATIVES, verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
            start = GrammarState(matcher, self._vocabulary)
            if not (fault := start.failure):
                return start
        raise RequestError(
            f"the guide cannot be compiled: {' '.join(fault.split())[:ERROR_LENGTH]}"
        )


def pattern_of(guide: Guide) -> str:
    """As one pattern, choices are a single alternative to the parser, however many they are."""
    return "|".join(map(_literal, guide.choice)) if guide.regex is None else guide.regex


def _source(guide: Guide | Grammar) -> str:
    if isinstance(guide, Grammar):
        return LLMatcher.grammar_from_lark(guide.lark)
    if not isinstance(guide.json_schema, str):
        return grammar_from("regex", pattern_of(guide))
    try:
        return LLMatcher.grammar_from_json_schema(
            json.dumps(spaced(read_schema(guide.json_schema)))
        )
    except (ValueError, RecursionError) as error:
        raise RequestError(f"json_schema cannot be read as JSON: {error}") from None


def _literal(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _trial(source: str) -> str:
    """What is wrong with a grammar, or nothing."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("trial.py"))]
    try:
        child = subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it takes more than {TRIAL_SECONDS} s"
    return "it is too large, or nests too deeply" if child.returncode else child.stdout.decode()
