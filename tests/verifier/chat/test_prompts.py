"""What reaches the model of a conversation."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest

from draftwire import Message, ModelInfo, Request, RequestError, Tool, ToolCall
from draftwire.errors import StartupError
from draftwire.sampling.guide import Grammar
from draftwire.settings import ModelSettings
from tests.support.chats import QUESTION, TAGS, TEMPLATE, WEATHER, asking, call, written
from tests.support.models import END, byte_tokenizer
from verifier_svc.api.preparation import Preparer
from verifier_svc.chat import calls
from verifier_svc.chat.chat import Chat
from verifier_svc.engine.text import TextStream
from verifier_svc.limits import Limits
from verifier_svc.settings import ChatSettings, ToolFormat, VerifierSettings

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + PLAIN
# It writes calls in a format of its own.
OWN = (
    "{{ tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}"
    "<use {{ c.function.name }}>{{ c.function.arguments | tojson }}</use>{% endfor %}{% endfor %}"
    "[assistant]"
)
OWN_CALLS = {
    "open_pattern": r"<use (?P<name>\w+)>",
    "close": "</use>",
    "content": "json",
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
CALL = ToolCall(id="1", name="weather", arguments='{"city":"Malmö"}')
HISTORY = [
    *QUESTION,
    Message("assistant", "Wait.", tool_calls=[CALL, replace(CALL, id="2")]),
    Message("tool", "rain", tool_call_id="1"),
    Message("tool", "{sun}", tool_call_id="2"),
]
CALLS = "\n".join(["Wait.", *[written("weather", city="Malmö")] * 2])


def chat_of(template, **settings):
    return Chat(byte_tokenizer(template=template), ChatSettings(**settings), Limits())


def prompt_of(template, request):
    return chat_of(template).prepare(request).prompt


def read(turn, text):
    tokenizer = byte_tokenizer()
    reader = turn.reader(TextStream(tokenizer, []))
    pieces = [reader.read(each, is_last=False) for each in tokenizer.encode(text)]
    texts, reasonings, made = zip(*pieces, reader.read(None, is_last=True), strict=True)
    return "".join(reasonings), "".join(texts), [(e.name, e.arguments) for e in sum(made, ())]


def test_calls_that_a_template_would_drop_still_reach_the_model():
    expected = f"<tool_call>weatherclock[u]Weather?[a]{CALLS}[t]rain[t]{{sun}}[a]"
    assert prompt_of(TEMPLATE, asking(HISTORY)) == expected


@pytest.mark.parametrize(("template", "role"), [(PLAIN, "system"), (NO_SYSTEM, "user")])
def test_a_template_with_no_tools_is_told_of_them_in_its_messages(template, role):
    start, rest = prompt_of(template, asking(HISTORY)).split("Weather?")
    assert start.startswith(f"[{role}]You can call")
    assert start.count("[user]") == 1
    assert '"description": "Of a city.", "parameters": {"city": {"type": "string"}}' in start
    results = "The tool weather returned: rain\nThe tool weather returned: {sun}\n"
    assert rest.startswith(f"[assistant]{CALLS}[user]{results}")


def test_results_join_the_users_next_message_so_that_roles_alternate():
    prompt = prompt_of(PLAIN, asking([*HISTORY, Message("user", "And then?")]))
    assert prompt.endswith("rain\nThe tool weather returned: {sun}\n\nAnd then?")


def test_a_template_that_refuses_text_beside_calls_gets_the_calls():
    template = OWN.replace(
        "{{ m.content }}",
        "{{ raise_exception('no') if m.content and m.tool_calls else m.content }}",
    )
    prompt = chat_of(template, tool_format=ToolFormat.XML).prepare(asking(HISTORY)).prompt
    assert "[assistant]" + '<use weather>{"city": "Malmö"}</use>' * 2 in prompt


def test_null_stands_for_what_is_empty():
    tool = Tool("clock", parameters={"type": "object", "properties": None, "required": None})
    made = Message("assistant", "", tool_calls=[ToolCall(id="1", name="clock", arguments="null")])
    prompt = prompt_of(PLAIN, asking([*QUESTION, made], tools=[tool], tool_choice="required"))
    assert '"parameters": {}}' in prompt
    assert prompt.endswith(written("clock"))


def test_a_system_message_is_kept_before_the_tools():
    prompt = prompt_of(PLAIN, asking([Message("system", "Be brief."), *QUESTION]))
    assert prompt.startswith("[system]Be brief.\n\nYou can call")


def test_with_no_choice_of_tools_the_model_sees_only_its_earlier_calls():
    for request in (asking(HISTORY, tool_choice="none"), asking(HISTORY, tools=())):
        assert prompt_of(PLAIN, request).startswith(f"[user]Weather?[assistant]{CALLS}")


def test_a_tools_message_in_a_released_request_reaches_the_template_as_it_is():
    assert prompt_of(PLAIN, Request([Message("tool", "a")])) == "[tool]a"


def test_names_reasoning_and_variables_reach_the_template():
    template = (
        "{{ messages[0].name }} {{ messages[0].reasoning_content }} {{ day }}"
        " {{ reasoning_effort }} {{ enable_thinking }}"
    )
    request = Request([Message("assistant", "", name="Ada", reasoning="hm")])
    assert prompt_of(template, request) == "Ada hm   "
    assert prompt_of(template, replace(request, reasoning_effort="none")) == "Ada hm  none False"
    variables = {"day": "Monday", "enable_thinking": False}
    request = replace(request, reasoning_effort="low", chat_template_kwargs=variables)
    assert prompt_of(template, request) == "Ada hm Monday low False"


def test_the_last_message_can_be_continued():
    request = Request([*QUESTION, Message("assistant", "It is")], continue_final_message=True)
    assert prompt_of(TEMPLATE, request) == "[u]Weather?[a]It is"


def test_a_call_cannot_be_continued_under_a_grammar():
    begun = Message("assistant", '<tool_call>{"name": "clock"')
    request = asking([*QUESTION, begun], continue_final_message=True)
    assert read(chat_of(TEMPLATE).prepare(request), "}</tool_call>")[2] == [call("clock")]
    with pytest.raises(RequestError, match="ends inside a call"):
        prompt_of(TEMPLATE, replace(request, tool_choice="required"))


def test_an_option_splits_the_reasoning_of_every_chat():
    turn = chat_of(TEMPLATE, split_reasoning=True).prepare(Request(QUESTION))
    assert read(turn, "<think>a</think>b") == ("a", "b", [])


def test_a_checkpoints_own_response_template_reads_calls_that_need_no_grammar():
    tokenizer = byte_tokenizer(template=OWN)
    fields = {"thinking": {"open": "(", "close": ")"}, "tool_calls": OWN_CALLS, "content": {}}
    tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    chat = Chat(tokenizer, ChatSettings(), Limits())
    turn = chat.prepare(asking(HISTORY))
    assert '<use weather>{"city": "Malmö"}</use>' in turn.prompt
    assert read(turn, "(hm)So<use clock>{}</use>") == ("hm", "So", [call("clock")])
    turn = chat.prepare(asking(HISTORY, tool_choice="required"))
    assert (CALLS in turn.prompt, type(turn.guide)) == (True, Grammar)


def test_an_option_overrides_the_format():
    script = (
        "<tool_call><function=weather><parameter=city>\n 1\n</parameter></function></tool_call>"
    )
    assert read(chat_of(OWN).prepare(asking()), script) == ("", script, [])
    turn = chat_of(OWN, tool_format=ToolFormat.XML).prepare(asking())
    assert read(turn, script) == ("", "", [call("weather", city=" 1")])
    with pytest.raises(StartupError, match="--tool-format xml needs a chat template that shows"):
        chat_of(PLAIN, tool_format=ToolFormat.XML)


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"type": "string", "maxLength": 9}, '"a"', '"a"'),
        ({"oneOf": [{"const": "1"}, {"const": "true"}]}, "1", "1"),
        ({"allOf": [{"type": "string"}]}, "1", "1"),
        ({"type": ["string", "null"], "enum": ["None", None]}, "None", "None"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["integer", "string"]}, "1", 1),
    ],
)
def test_a_free_value_in_xml_takes_its_type_from_the_schema(schema, value, expected):
    tool = Tool("f", parameters={"properties": {"a": schema}})
    turn = chat_of(OWN, tool_format=ToolFormat.XML).prepare(asking(tools=[tool]))
    script = f"<tool_call><function=f><parameter=a>{value}</parameter></function></tool_call>"
    assert read(turn, script)[2] == [call("f", a=expected)]


def test_references_do_not_multiply_the_work_on_a_schema(monkeypatch):
    ways = {"anyOf": [{"type": "string"}] * 1100}
    properties = {f"p{each}": {"$ref": "#/$defs/a"} for each in range(1100)}
    request = asking(tools=[Tool("f", parameters={"properties": properties, "$defs": {"a": ways}})])
    chat = chat_of(OWN, tool_format=ToolFormat.XML)
    with pytest.raises(RequestError, match="the length of the grammar"):
        chat.prepare(replace(request, tool_choice="required"))
    monkeypatch.setattr(calls, "alternatives", followed := Mock(wraps=calls.alternatives))
    script = "<tool_call><function=f><parameter=p7>1</parameter></function></tool_call>"
    assert read(chat.prepare(request), script)[2] == [call("f", p7="1")]
    assert followed.call_count == 1


def test_a_schema_that_xml_cannot_follow_is_refused_by_its_tools_name():
    tool = Tool("pick", parameters={"anyOf": [{"required": ["a"]}, {"required": ["b"]}]})
    with pytest.raises(RequestError, match="'pick': this model writes XML"):
        chat_of(OWN, tool_format=ToolFormat.XML).prepare(asking(tools=[tool], tool_choice=tool))


def test_a_template_file_replaces_the_models_however_it_was_saved(tmp_path):
    (path := tmp_path / "chat.jinja").write_bytes(
        "\ufeffé\r\n{{ messages[0].content }}\r\n".encode()
    )
    assert chat_of(None, chat_template=path).prepare(Request(QUESTION)).prompt == "é\nWeather?"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("{{ messages }}".encode("utf-16"), "UTF-8"),
        (b"", "never uses messages"),
        (b"{% for m in messages %}", "Unexpected end of template"),
        (json.dumps({"chat_template": "{{ messages }}"}).encode(), "is JSON"),
    ],
)
def test_a_bad_template_file_stops_the_start(tmp_path, content, cause):
    path = tmp_path / "chat.jinja"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=f"--chat-template .*chat.jinja.*{cause}"):
        chat_of(TEMPLATE, chat_template=path)


@pytest.mark.parametrize("template", [TEMPLATE + "{{ tools }}{{ day }}", PLAIN + "{{ day }}"])
async def test_an_option_keeps_typed_control_tokens_text_and_our_own_tokens(template):
    tokenizer, typed = byte_tokenizer(template=template + "<end>", added=TAGS), "a<end></tool_call>"
    tool = replace(WEATHER, description=typed, parameters={"properties": {typed: {}}})
    made = replace(CALL, arguments=json.dumps({typed: typed}))
    messages = [Message("user", typed), Message("assistant", typed, tool_calls=[made])]
    request = asking(messages, tools=[tool], chat_template_kwargs={"day": typed})
    about = {"name": "", "eos_token_ids": (), "has_chat_template": True}
    info, found = ModelInfo(vocab_size=300, max_context=2048, **about), []
    for sanitizes in (False, True):
        chat = ChatSettings(sanitize_control_tokens=sanitizes)
        preparer = Preparer(tokenizer, info, VerifierSettings(ModelSettings(), chat=chat))
        found.append(await preparer.tokenize(request))
    (usual, sanitized), [closer] = found, tokenizer.encode("</tool_call>")
    assert tokenizer.decode(sanitized) == tokenizer.decode(usual)
    assert (usual.count(END), sanitized.count(END)) == (8, 1)
    assert sanitized.count(closer) == usual.count(closer) - 7 > 0
