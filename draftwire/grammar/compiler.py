"""Turns guides into grammars, on threads of its own, so that no stream waits for another's."""

import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from draftwire.errors import RequestError, first_line
from draftwire.grammar.state import GrammarState
from draftwire.guide import Guide

CACHED_GRAMMARS = 64
TRIAL_SECONDS = 30
ERROR_LENGTH = 400  # llguidance quotes the grammar, and a gRPC status must stay small
# Stands for every end token, since those differ by request.
END = "<|the grammar's end|>"


class GrammarCompiler:
    def __init__(self, tokenizer: Any, *, trusted: bool = False) -> None:
        """Takes about a second. `trusted` guides have compiled elsewhere, and need no trial."""
        self._trusted, self._threads = trusted, ThreadPoolExecutor(thread_name_prefix="grammar")
        self._compile_once = lru_cache(CACHED_GRAMMARS)(self._compile)
        self._vocabulary: LLTokenizer | str  # or why llguidance cannot read the tokenizer
        try:
            backend = copy(tokenizer.backend_tokenizer)
            backend.no_padding()
            backend.no_truncation()
            backend.add_special_tokens([END])
            self._vocabulary = LLTokenizer(backend.to_str(), eos_token=backend.token_to_id(END))
        except (AttributeError, ValueError) as error:
            self._vocabulary = first_line(error)

    def compile(self, guide: Guide) -> Future[GrammarState]:
        """Gives the state before the first token, or fails with RequestError."""
        return self._threads.submit(self._compile_once, guide)

    def _compile(self, guide: Guide) -> GrammarState:
        if isinstance(self._vocabulary, str):
            raise RequestError(f"this model's tokenizer cannot be guided: {self._vocabulary}")
        source = _source(guide)
        if not (fault := None if self._trusted else _trial(source)):
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
            start = GrammarState(matcher, self._vocabulary)
            if not (fault := start.failure):
                return start
        raise RequestError(
            f"the guide cannot be compiled: {' '.join(fault.split())[:ERROR_LENGTH]}"
        )


def _source(guide: Guide) -> str:
    if guide.regex is not None:
        return grammar_from("regex", guide.regex)
    if guide.choice:
        return grammar_from("choice", json.dumps(guide.choice))
    assert isinstance(guide.json_schema, str)
    try:
        # llguidance would splice any text into a document of its own.
        if not isinstance(json.loads(guide.json_schema), dict):
            raise RequestError("json_schema must be a JSON object")
        # Left free to add white space, a model may never do anything else.
        return LLMatcher.grammar_from_json_schema(
            guide.json_schema,
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    except (ValueError, RecursionError) as error:
        raise RequestError(f"json_schema cannot be read as JSON: {error}") from None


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
