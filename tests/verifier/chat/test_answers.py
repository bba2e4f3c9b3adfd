"""Reasoning, text and calls come apart in the same way, wherever a step ends."""

import json
from dataclasses import replace

import pytest

from draftwire import Guide, Message
from draftwire.models.runner import ModelRunner
from draftwire.settings import ModelSettings
from tests.support.chats import (
    CLOCK,
    QUESTION,
    TAGS,
    WEATHER,
    answer_to,
    asking,
    at_every_boundary,
    call,
    chat_model,
    outcome,
    written,
)
from tests.support.lockstep import Lockstep, fixed, model_drafter

OSLO, TIME = written("weather", city="Oslo 🌧"), written("clock")
CALLS = [call("weather", city="Oslo 🌧"), call("clock")]
THOUGHT = "<think>\nIt may\n\nrain.\n</think>\n\n"
REASONING = "It may\n\nrain."
STRICT = [replace(WEATHER, strict=True), CLOCK]


@pytest.fixture(scope="module", params=[TAGS, ()], ids=["tags are tokens", "tags are spelled"])
def runner(request, zoo):
    return ModelRunner(ModelSettings(chat_model(zoo, added=request.param)))


@pytest.fixture(scope="module")
def with_tokens(zoo):
    return ModelRunner(ModelSettings(chat_model(zoo)))


CASES = {
    "free calls": ({}, f"{THOUGHT}Wait.\n{OSLO}\n{TIME}\n", "Wait.", CALLS),
    "strict calls": ({"tools": STRICT}, f"{THOUGHT}Wait.\n{OSLO}\n{TIME}", "Wait.", CALLS),
    "required calls": ({"tool_choice": "required"}, f"{THOUGHT}{OSLO}\n{TIME}", "", CALLS),
    "strict tools, unused": ({"tools": STRICT}, f"{THOUGHT}  a <b>\n", "  a <b>\n", []),
    "reasoning that the prompt opens": (
        {"reasoning_effort": "high", "tool_choice": WEATHER},
        THOUGHT.removeprefix("<think>\n") + OSLO,
        "",
        CALLS[:1],
    ),
    "a schema after the reasoning": (
        {"tools": (), "reasoning_effort": "low", "guide": Guide(json_schema=WEATHER.parameters)},
        THOUGHT + '{"city": "é"}',
        '{"city": "é"}',
        [],
    ),
    "a pattern that starts with white space": (
        {"guide": Guide(regex=r"\n \d+ ")},
        f"{THOUGHT}\n ٣1 ",
        "\n ٣1 ",
        [],
    ),
    "a call in place of a guide": ({"guide": Guide(choice=["a"])}, THOUGHT + TIME, "", CALLS[1:]),
}


@pytest.mark.parametrize("case", CASES)
def test_an_answer_is_the_same_wherever_a_step_ends(runner, case):
    options, script, text, calls = CASES[case]
    answer = at_every_boundary(runner, asking(**options), script)
    assert answer.is_as_dictated
    assert outcome(answer) == (REASONING, text, calls, "tool_calls" if calls else "stop")


def test_a_stop_string_ends_the_text_and_neither_the_reasoning_nor_a_call(runner):
    script = f"{THOUGHT}{OSLO}\nThen it rains on."
    answer = at_every_boundary(runner, asking(stop=["rain", "Oslo"]), script)
    assert outcome(answer) == (REASONING, "Then it ", CALLS[:1], "tool_calls")


def test_an_answer_that_is_cut_anywhere_loses_nothing(runner):
    script = f"<think>a b</think>Hm\n{TIME}"
    tokenizer, whole = runner.checkpoint.tokenizer, answer_to(runner, asking(), script)
    for count in range(1, len(whole.tokens)):
        answer = answer_to(runner, asking(max_tokens=count), script, shift=2)
        reasoning, text, calls, reason = outcome(answer)
        raw = tokenizer.decode(answer.tokens).replace("<think>", "").replace("</think>", "")
        assert reason == "length"
        assert "".join((reasoning + text + TIME * len(calls)).split()).startswith(
            "".join(raw.split())
        )
    assert calls == CALLS[1:]


def test_a_resumed_answer_goes_on_from_any_token(with_tokens):
    request, script = asking(tools=STRICT), f"<think>é</think>\n\nHm\n{TIME}\n{TIME}"
    whole = answer_to(with_tokens, request, script)
    for count in range(1, len(whole.tokens)):
        rest = answer_to(with_tokens, replace(request, resume=[whole.tokens[:count]]), script)
        assert [(e.text, e.reasoning, len(e.calls)) for e in rest.pieces] == [
            (e.text, e.reasoning, len(e.calls)) for e in whole.pieces[count:]
        ]
        assert (rest.steps[-1].finish_reason, rest.usage.reasoning_tokens) == ("tool_calls", 4)


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "weather", "arguments": {"city": }}',
        '{"name": "unknown", "arguments": {}}',
        '{"name": "clock", "arguments": [1]}',
        '{"name": "clock", "arguments": {"a": NaN}}',
        '{"name": "clock", "arguments": {"a": "\\ud800"}}',
        '{"name": ["clock"]}',
        '{"name": "weather", "city": "Oslo"}',
        '{"name": "weather", "args": {"city": "Oslo"}}',
        '"clock"',
        "[]",
        "",
    ],
)
def test_a_call_that_does_not_parse_comes_back_as_text(runner, body):
    broken = f"See <tool_call>\n{body}\n</tool_call> or"
    answer = answer_to(runner, asking(), f"{broken}\n{TIME}", shift=3)
    assert outcome(answer) == ("", broken, CALLS[1:], "tool_calls")


@pytest.mark.parametrize(
    "script",
    [
        '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo 🌧"}}, {"name": "clock"}]',
        '<tool_call>{"arguments": "{\\"city\\": \\"Oslo 🌧\\"}", "name": "weather"}</tool_call>'
        '<tool_call>{"name": "clock", "parameters": {}}</tool_call>',
    ],
    ids=["a list that is never closed", "other keys"],
)
def test_calls_as_small_models_write_them_are_read(runner, script):
    assert outcome(answer_to(runner, asking(), script)) == ("", "", CALLS, "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_argument_may_quote_the_tags(runner, choice):
    city = '<think> "<tool_call>{}</tool_call>'
    start, end = written("weather", city="@").split("@")
    parts = start, [json.dumps(city)[1:-1]], end
    answer = answer_to(runner, asking(tool_choice=choice), *parts, shift=1)
    assert outcome(answer) == ("", "", [call("weather", city=city)], "tool_calls")


def test_a_tag_that_is_spelled_out_is_text_if_the_model_has_a_token_for_it(with_tokens):
    parts = "<think>", ["a</think>b"], "</think>", [TIME]
    assert outcome(answer_to(with_tokens, asking(), *parts)) == ("a</think>b", TIME, [], "stop")


@pytest.mark.parametrize("is_spelled", [False, True])
def test_reasoning_starts_only_an_answer(runner, is_spelled):
    text = "Models write <think>x</think> first."
    answer = answer_to(runner, asking(), [text] if is_spelled else text)
    assert outcome(answer) == ("", text, [], "stop")


@pytest.mark.parametrize("guide", [Guide(regex=""), Guide(choice=[""])])
def test_a_guide_may_allow_no_text_after_the_reasoning(runner, guide):
    request = asking(tools=(), reasoning_effort="low", guide=guide)
    assert outcome(answer_to(runner, request, THOUGHT + "No")) == (REASONING, "", [], "stop")


def test_a_request_as_released_keeps_its_text(runner):
    request = asking(tools=(), chat_template_kwargs={"unused": 1})
    answer = answer_to(runner, request, THOUGHT + TIME)
    assert outcome(answer) == ("", THOUGHT + TIME, [], "stop")
    assert answer.usage.reasoning_tokens == 0


def test_with_no_choice_of_tools_a_call_is_text(runner):
    answer = answer_to(runner, asking(tool_choice="none"), THOUGHT + TIME)
    assert outcome(answer) == (REASONING, TIME, [], "stop")


@pytest.mark.parametrize(
    ("begun", "script", "expected"),
    [
        ("<think>It", " may</think>\nYes", (" may", "Yes")),
        ("<think>a</think>So", " yes", ("", " yes")),
        ("So ", "\n\nyes", ("", "\n\nyes")),
    ],
)
def test_a_continued_message_goes_on_where_it_stands(runner, begun, script, expected):
    request = asking([*QUESTION, Message("assistant", begun)], continue_final_message=True)
    assert outcome(answer_to(runner, request, script))[:2] == expected


UNRULY = {
    "text where a call is required": (
        {"tool_choice": "required", "reasoning_effort": "none"},
        "No",
    ),
    "another tool than the one named": ({"tool_choice": CLOCK}, f"{OSLO}\n{TIME}"),
    "a second call of the one named": ({"tool_choice": CLOCK}, f"{TIME}\n{TIME}"),
    "a second call where one is allowed": ({"parallel_tool_calls": False}, f"a{TIME}\n{TIME}"),
    "a wrong key in a strict call": ({"tools": STRICT}, "a" + written("weather", town="x")),
    "reasoning that was turned off": (
        {"reasoning_effort": "none", "tool_choice": CLOCK},
        THOUGHT + TIME,
    ),
}


@pytest.mark.parametrize("case", UNRULY)
def test_the_grammar_holds_a_model_that_wants_otherwise(runner, case):
    options, script = UNRULY[case]
    quote = runner.checkpoint.tokenizer.encode('"')[0]
    request = asking(max_tokens=200, **options)
    request = replace(request, sampling=replace(request.sampling, logit_bias={quote: 100}))
    answer = answer_to(runner, request, script, shift=4)
    [(name, arguments)] = answer.calls
    assert not answer.is_as_dictated
    assert [*json.loads(arguments)] == (["city"] if name == "weather" else [])
    assert name == getattr(request.tool_choice, "name", name)
    assert (answer.reasoning, answer.steps[-1].finish_reason) == ("", "tool_calls")


def test_a_tool_that_is_not_strict_stays_free_beside_one_that_is(runner):
    answer = answer_to(runner, asking(tools=STRICT), written("clock", zone=1))
    assert answer.calls == [call("clock", zone=1)]


def test_a_draft_model_follows_the_grammar_of_a_call(zoo):
    pair = Lockstep(chat_model(zoo))
    pair.attach(model_drafter(chat_model(zoo), fixed(4, 1)))
    [answer] = pair.run(asking(tool_choice=CLOCK, reasoning_effort="none"))
    assert answer.calls == CALLS[1:]
    assert answer.usage.accepted_tokens >= answer.usage.draft_tokens - 4 > 20
