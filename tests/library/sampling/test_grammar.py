import json
import re
import threading
from concurrent.futures import wait
from itertools import product
from typing import Literal

import pydantic
import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from draftwire import Guide, RequestError
from draftwire.sampling.grammar import compiler
from draftwire.sampling.grammar.compiler import GrammarCompiler
from draftwire.sampling.grammar.schema import FORMATS
from tests.support.models import byte_tokenizer

BYTES = byte_tokenizer()
GRAMMARS = GrammarCompiler(BYTES)


def accepts(guide, text):
    state = GRAMMARS.compile(guide).result()
    for token in BYTES.encode(text, split_special_tokens=True):
        if not state.allowed(300)[token]:
            return False
        state = state.after([token])
    return state.is_complete


def chain_of_references(length):
    connections = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": connections | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize("text", ['a"b', "é🙂\n\\/", "", "a.*", "x<end>y", "\x7f\0"], ids=ascii)
def test_a_choice_is_taken_literally(text):
    guide = Guide(choice=[text, "other"])
    assert accepts(guide, text)
    assert not accepts(guide, text + "b")


def test_thousands_of_choices_or_optional_properties_can_be_followed():
    words = [f"w{number * 7919 % 100_003}" for number in range(3000)]
    assert accepts(Guide(choice=words), words[-1])
    schema = {"type": "object", "properties": {word: {"const": 1} for word in words[:1000]}}
    assert accepts(Guide(json_schema=schema), json.dumps({words[5]: 1, words[900]: 1}))


def test_equal_guides_compile_once_and_a_known_one_waits_for_no_other(monkeypatch):
    known, go = GRAMMARS.compile(Guide(regex="known")).result(), threading.Event()
    monkeypatch.setattr(compiler, "_trial", lambda _: go.wait(60) and "")
    slow = [GRAMMARS.compile(Guide(regex=f"slow{number // 2}")) for number in range(80)]
    try:
        assert GRAMMARS.compile(Guide(regex="known")).result(timeout=0) is known
        assert len(set(slow)) == 40
    finally:
        go.set()
        wait(slow)


def test_a_schema_may_be_a_dict_or_text_and_keeps_the_order_of_its_properties():
    schema = {"type": "object", "properties": {"z": {"const": 1}, "a": {"const": 2}}}
    for given in (schema, json.dumps(schema, indent=1).replace("\n", "\r\n")):
        assert accepts(Guide(json_schema=given), '{"z": 1, "a": 2}')
        assert not accepts(Guide(json_schema=given), '{"a": 2, "z": 1}')
    assert accepts(Guide(json_schema={}), "[1]")
    assert accepts(Guide(json_schema=chain_of_references(30)), "[[[]]]")


@pytest.mark.parametrize(
    "inert",
    [
        {"propertyNames": {"type": "string"}},
        {"format": "uuid4"},
        {"uniqueItems": False},
        {"required": None, "properties": None},
        {"default": 2**63, "examples": [2**63]},
        {"unevaluatedProperties": True, "dependentRequired": {}},
        {"if": {"type": "string"}, "minContains": 2},
    ],
    ids=str,
)
def test_a_keyword_that_constrains_nothing_is_no_reason_to_refuse(inert):
    inner = {"type": ["string", "object", "array"], **inert}
    schema = {"$defs": {"a": {"items": inner}}, "properties": {"k": {"$ref": "#/$defs/a"}}}
    assert accepts(Guide(json_schema=schema), '{"k": ["x", {"y": 1}, [1, 1]]}')
    assert not accepts(Guide(json_schema=schema), '{"k": [1]}')


def test_a_property_or_a_constant_may_look_like_such_a_keyword():
    schema = {"properties": {"format": {"const": {"format": "x"}}}, "required": ["format"]}
    assert accepts(Guide(json_schema=schema), '{"format": {"format": "x"}}')
    assert not accepts(Guide(json_schema=schema), '{"format": {}}')


def test_a_schema_may_admit_nothing_as_zod_writes_that():
    optional = {"anyOf": [{"not": {}}, {"type": "integer"}]}
    guide = Guide(json_schema={"properties": {"a": optional, "b": {"not": {}}}})
    texts = ('{"a": 1}', '{"a": null}', '{"b": 1}')
    assert [accepts(guide, each) for each in texts] == [True, False, False]


def test_zods_pattern_for_an_email_address_is_enforced():
    local = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    pattern = local + r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    guide = Guide(json_schema={"type": "string", "pattern": pattern})
    for text in ("".join(each) + "@b.org" for each in product("a.'", repeat=4)):
        assert accepts(guide, f'"{text}"') == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("name", FORMATS)
def test_a_known_format_is_enforced(name):
    assert not accepts(Guide(json_schema={"type": "string", "format": name}), '"? ?"')


def test_objects_that_differ_in_a_constant_with_a_default_are_told_apart():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(pydantic.BaseModel):
        kind: Literal["dog", "pup"] = "dog"
        age: int = 0

    class Owner(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    guide = Guide(json_schema=Owner.model_json_schema())
    assert accepts(guide, '{"pet": {"kind": "cat"}}')
    assert accepts(guide, '{"pet": {"kind": "pup", "age": 1}}')
    assert not accepts(guide, '{"pet": {}}')  # it would fit both


BAD_GUIDES = {
    "propertyNames": Guide(json_schema={"propertyNames": {"maxLength": 1}}),
    "oneOf": Guide(json_schema={"oneOf": [{"properties": {"k": {"const": 1}}}] * 2}),
    "cannot be read as JSON": Guide(json_schema='{}}, {"lark_grammar": "start: /a/"'),
    "maximum recursion depth": Guide(json_schema="[" * 100_000),
    "must be a JSON object": Guide(json_schema="[]"),
    "Invalid type: foo": Guide(json_schema={"type": "foo"}),
    "uniqueItems": Guide(json_schema={"type": "array", "uniqueItems": True}),
    "Unsatisfiable": Guide(json_schema={"type": "integer", "minimum": 3, "maximum": 1}),
    "does not exist": Guide(json_schema={"$ref": "#/missing"}),
    "nests too deeply": Guide(json_schema=chain_of_references(5000)),
    "unclosed group": Guide(regex="("),
    "2..53 would be rounded": Guide(json_schema={"const": 1234567890123456789}),
    "no text fits it": Guide(regex=r"[^\s\S]"),
    "invalid regex": Guide(regex="(" * 50_000),
}


@pytest.mark.parametrize("cause", BAD_GUIDES)
def test_a_guide_that_cannot_be_compiled_is_refused_in_one_short_line(cause):
    with pytest.raises(RequestError, match=cause) as failure:
        GRAMMARS.compile(BAD_GUIDES[cause]).result()
    assert len(str(failure.value)) < 500
    assert "\n" not in str(failure.value)


def test_a_guide_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(compiler, "TRIAL_SECONDS", 0)
    with pytest.raises(RequestError, match="takes more than"):
        GRAMMARS.compile(Guide(regex="slow")).result()


@pytest.mark.parametrize(
    "fields",
    [{}, {"regex": "a", "choice": ["a"]}, {"choice": "ab"}, {"json_schema": {1j}}],
    ids=str,
)
def test_a_guide_is_exactly_one_well_formed_thing(fields):
    with pytest.raises(RequestError):
        Guide(**fields)


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_guides():
    words = Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))
    grammars = GrammarCompiler(PreTrainedTokenizerFast(tokenizer_object=words))
    with pytest.raises(RequestError, match="tokenizer cannot be guided"):
        grammars.compile(Guide(regex="a")).result()
