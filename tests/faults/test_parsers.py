"""Seeded fuzzing of the parsers. Each gives a sound result or its own error, and no other."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire import DraftwireError, RequestError, Tool
from draftwire.sampling.grammar.schema import read_schema
from draftwire.weights.gguf.header import read_header
from draftwire_cli.prompts import read_prompts
from tests.formats.files import FILES
from tests.support.chats import CLOCK, WEATHER, asking
from tests.support.fuzzing import json_values, mutated
from tests.support.models import byte_tokenizer
from verifier_svc.chat.arguments import SYNTAXES
from verifier_svc.chat.calls import CallParser
from verifier_svc.chat.delimiters import Delimiters
from verifier_svc.chat.formats import load_format
from verifier_svc.chat.lark import Lark
from verifier_svc.chat.reader import Regions, ResponseReader
from verifier_svc.chat.tools import described_tools
from verifier_svc.engine.text import TextStream
from verifier_svc.limits import Limits
from verifier_svc.settings import ToolFormat

KEYWORDS = [
    *("type", "properties", "required", "items", "enum", "const", "$ref", "$defs", "city"),
    *("anyOf", "oneOf", "allOf", "not", "format", "pattern", "additionalProperties", "if"),
]
VALUES = json_values(KEYWORDS, ["object", "string", "array", "null", "city", "#", "#/$defs/city"])
SCHEMAS = st.dictionaries(st.sampled_from(KEYWORDS), VALUES, max_size=3)
SCHEMAS |= SCHEMAS.map(lambda each: {"type": "object", "properties": {"city": each}})
ARGUMENTS = {
    "json": '{"city": "Oslo é"}',
    "xml": "<parameter=city>\nOslo é\n</parameter>\n",
    "gemma": '{city:<|"|>Oslo é<|"|>}',
}


def both_outcomes(strategy, parse, error, examples=1000):
    """The inputs must be good enough for some to parse, and bad enough for some to fail."""
    outcomes = Counter()

    @settings(max_examples=examples)
    @given(strategy)
    def check(value):
        try:
            parse(value)
            outcomes["parsed"] += 1
        except error:
            outcomes["refused"] += 1

    check()
    assert len(outcomes) == 2, outcomes


def test_a_random_schema_is_rewritten_once_and_for_all_or_refused():
    def rewrite(schema):
        once = json.dumps(read_schema(json.dumps(schema)))
        assert json.dumps(read_schema(once)) == once

    both_outcomes(SCHEMAS | VALUES, rewrite, RequestError)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_random_tool_gets_a_grammar_or_is_refused(syntax):
    delimiters = Delimiters(byte_tokenizer(), [])

    def build(schema):
        tool = Tool("a", parameters=json.dumps(schema))
        described_tools(asking(tools=[tool]))
        assert SYNTAXES[syntax](Lark(delimiters, Limits()), read_schema(tool.parameters))

    both_outcomes(SCHEMAS, build, RequestError)


@pytest.mark.parametrize("name", ToolFormat)
def test_a_damaged_call_is_a_sound_call_or_else_text(name):
    known, tokenizer, outcomes = load_format(name), byte_tokenizer(), set()
    layout = known.layout
    regions = Regions(known.template, Delimiters(tokenizer, known.template), with_calls=True)
    values = {"name": "weather", "arguments": ARGUMENTS[layout.arguments], "id": "abcdefghi"}
    call = layout.write(layout.calls[0], **values) + layout.closing
    pieces = [call, call[: len(call) // 2], layout.trigger, *layout.reasoning, '"', "\\", "\n", "a"]
    texts = st.lists(st.sampled_from(pieces), max_size=3).map("".join) | st.just(call)
    tools = st.just(WEATHER) | SCHEMAS.map(lambda e: replace(WEATHER, parameters=json.dumps(e)))

    @settings(max_examples=300)
    @given(texts.map(str.encode).flatmap(mutated), tools, st.booleans())
    def check(data, tool, is_strict):
        request = asking(tools=[replace(tool, strict=is_strict), CLOCK])
        parser = CallParser(known.template, request)
        reader = ResponseReader(TextStream(tokenizer, []), regions, parser, ("", ""))
        tokens = tokenizer.encode(text := data.decode(errors="replace"))
        read = [reader.read(each, is_last=False) for each in tokens]
        read.append(reader.read(None, is_last=True))
        calls = [each for piece in read for each in piece.calls]
        for each in calls:
            assert each.name in ("weather", "clock")
            assert isinstance(json.loads(each.arguments), dict)
        if not calls and "Oslo" in text:
            assert "Oslo" in "".join(each.reasoning + each.text for each in read), "text was lost"
        outcomes.add(bool(calls))

    check()
    assert outcomes == {False, True}


def test_a_damaged_gguf_header_is_refused_or_its_tensors_lie_in_the_file(tmp_path):
    whole, file = (FILES / "llama.gguf").read_bytes(), tmp_path / "model.gguf"
    _, tensors = read_header(FILES / "llama.gguf")
    end = min(each.start for each in tensors.values())
    places = st.integers(0, 900) | st.integers(end - 1500, end)  # the vocabulary lies between

    def read(changes):
        data = bytearray(whole)
        for at, value in changes.items():
            data[at] = value
        file.write_bytes(data)
        for each in read_header(file)[1].values():
            assert 0 < each.start <= each.start + each.size <= len(whole)

    values = st.sampled_from([0, 1, 8, 9, 255]) | st.integers(0, 255)
    both_outcomes(st.dictionaries(places, values, max_size=3), read, ValueError, 2000)


def test_a_random_file_of_prompts_is_read_or_refused(tmp_path):
    keys = ["prompt", "messages", "turns", "role", "content", "category"]
    lines = st.dictionaries(st.sampled_from(keys), json_values(keys, ["user", "a"]), max_size=2)
    lines |= st.just({"messages": [{"role": "user", "content": "a"}], "turns": ["a", "b"]})
    files = st.lists(lines.map(json.dumps), max_size=2).map("\n".join).map(str.encode)

    def read(drawn):
        (file := tmp_path / "prompts").write_bytes(drawn[0])
        assert all(each.content for each in read_prompts(file, raw=False, conversations=drawn[1]))

    both_outcomes(st.tuples(files.flatmap(mutated), st.booleans()), read, DraftwireError)
