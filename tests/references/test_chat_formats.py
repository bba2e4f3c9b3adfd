"""Each format against published chat templates: what a template writes, we read and allow."""

import json
import re
from dataclasses import replace
from functools import cache

import jsonschema
import pytest

from draftwire import Guide, Message, Sampling, Tool, ToolCall
from draftwire.models.runner import ModelRunner
from draftwire.settings import ModelSettings
from tests.support.chats import (
    CLOCK,
    QUESTION,
    TAGS,
    answer_to,
    asking,
    at_every_boundary,
    call,
    chat_model,
    outcome,
)
from tests.support.compose import ROOT
from tests.support.lockstep import Lockstep
from tests.support.models import byte_tokenizer
from tests.support.schemas import FLAG, TEXT, WHOLE, record
from verifier_svc.chat.chat import Chat
from verifier_svc.chat.history import as_json
from verifier_svc.chat.template import ChatTemplate
from verifier_svc.chat.tools import described_tools
from verifier_svc.limits import Limits
from verifier_svc.settings import ChatSettings

PUBLISHED = ROOT / ".venv/references/trl/chat_templates"
TOKENS = "{% set bos_token = '' %}{% set eos_token = '</s>' %}"
# In the shape of Mistral's older templates, of which that package has none with tools.
MISTRAL_LIST = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role != 'assistant' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " * (not loop.last) }}'
    "{% endfor %}]</s>{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[INST]", "[/INST]"]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|turn>"]
HARMONY = [f"<|{e}|>" for e in ("start", "channel", "message", "end", "constrain", "call")]
# By template: its format, its special tokens, and what ends a turn.
FAMILIES = {
    "qwen3": ("json", ["<|im_start|>"], "<|im_end|>"),
    "qwen3_5_think": ("xml", ["<|im_start|>"], "<|im_end|>"),
    "qwen3_8": ("xml", ["<|im_start|>"], "<|im_end|>"),
    "llama3_1": ("llama3", ["<|python_tag|>", "<|start_header_id|>"], "<|eot_id|>"),
    "mistral_medium_3_5": ("mistral", MISTRAL, "</s>"),
    "mistral-list": ("mistral-list", MISTRAL, "</s>"),
    "gemma4_v5": ("gemma4", GEMMA, "<|tool_response>|<turn|>"),
    "gptoss": ("harmony", HARMONY, "<|call|>|<|return|>"),
}
CODE = "  if a < b:\n    say(\"é 🙂\", '</parameter>')\n"
SPOT = record(x=WHOLE, y=TEXT)
SCHEMA = record(code=TEXT, count=WHOLE, digits=TEXT, mode={"enum": ["1", "on"]})
SCHEMA["properties"] |= {
    "note": {"anyOf": [TEXT, {"type": "null"}]},
    "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}},
    "unit": {"type": ["string", "null"], "enum": ["m", "None"]},
    "unused": FLAG,
    "void": {"not": {}},
    "x-max-age": WHOLE,
}
EDIT = Tool("fs.edit-file", "Edits.", SCHEMA | {"$defs": {"spot": SPOT}})
ARGUMENTS = {"code": CODE, "count": -3, "digits": "42", "mode": "1", "note": None}
ARGUMENTS["spots"] = [{"x": 1, "y": "a,b-c:{None"}]
ARGUMENTS |= {"unit": "None", "x-max-age": 1}


def source_of(name):
    if name == "mistral-list":
        return MISTRAL_LIST
    assert PUBLISHED.is_dir(), "run make .venv/references"
    return TOKENS + (PUBLISHED / f"{name}.jinja").read_text()


class Family:
    def __init__(self, zoo, name):
        self.format, special, ends = FAMILIES[name]
        added = TAGS if self.format in ("json", "xml") else ()
        self.runner = ModelRunner(ModelSettings(chat_model(zoo, source_of(name), added, special)))
        self.tokenizer = self.runner.checkpoint.tokenizer
        self.ends = "|".join(map(re.escape, re.findall("<.*?>", ends)))
        self.reasoning = "" if self.format in ("llama3", "mistral-list") else "I should\nact."
        self.calls = [call(EDIT.name, **ARGUMENTS), call("clock")]
        del self.calls[1 if self.format in ("llama3", "harmony") else 2 :]

    def written(self, request, text="", calls=()):
        """The answer as the template itself would write it into a history."""
        calls = [ToolCall(id=f"call0000{i}", name=n, arguments=a) for i, (n, a) in enumerate(calls)]
        answer = Message("assistant", text, reasoning=self.reasoning, tool_calls=calls)
        template, tools = ChatTemplate(self.tokenizer), described_tools(request)
        prompt = template.render(as_json(QUESTION), tools)
        whole = self.tokenizer.apply_chat_template(
            as_json([*QUESTION, answer]), tools, tokenize=False
        )
        assert whole.startswith(prompt)
        return re.split(self.ends, whole.removeprefix(prompt))[0]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, zoo):
    return Family(zoo, request.param)


def as_objects(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def test_the_format_is_found_from_the_template(family):
    assert Chat(family.tokenizer, ChatSettings(), Limits()).dialect.format == family.format


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [EDIT, CLOCK]},
        {"tools": [EDIT, CLOCK], "tool_choice": "required"},
        {"tools": [replace(EDIT, strict=True), CLOCK]},
        {"tools": [EDIT, replace(CLOCK, strict=True)]},
    ],
    ids=["free", "required", "strict", "beside a strict tool"],
)
def test_calls_are_read_and_allowed_as_the_template_writes_them(family, options):
    script = family.written(request := asking(**options), calls=family.calls)
    answer = at_every_boundary(family.runner, request, script)
    reasoning, text, calls, reason = outcome(answer)
    assert answer.is_as_dictated
    assert (reasoning, text, reason) == (family.reasoning, "", "tool_calls")
    assert as_objects(calls) == as_objects(family.calls)


@pytest.mark.parametrize(
    "options",
    [{}, {"parallel_tool_calls": False}, {"guide": Guide(regex=r"Say \{.*")}],
    ids=["free", "under a grammar", "guided"],
)
def test_text_is_read_as_the_template_writes_it(family, options):
    text = 'Say {"name": "clock", "parameters": {}}'
    script = family.written(request := asking(**options), text)
    answer = at_every_boundary(family.runner, request, script)
    assert answer.is_as_dictated
    assert outcome(answer) == (family.reasoning, text, [], "stop")


def test_an_enforced_string_may_quote_the_markup_of_arguments(family):
    calls = [call("weather", city="a</parameter>\n<parameter=b>\nc")]
    script = family.written(request := asking(tool_choice="required"), calls=calls)
    assert answer_to(family.runner, request, script).calls == calls


def test_text_goes_on_under_a_grammar(family):
    messages = [*QUESTION, Message("assistant", "Write")]
    request = asking(messages, continue_final_message=True, parallel_tool_calls=False)
    assert answer_to(family.runner, request, " {a}").text == " {a}"


def test_a_call_that_is_cut_short_is_text(family):
    request = asking(tools=[EDIT])
    script = family.written(request, calls=family.calls[:1])
    cut = script[: script.index("digits")]
    _, text, calls, _ = outcome(answer_to(family.runner, request, cut))
    assert (calls, cut.endswith(text), EDIT.name in text) == ([], True, True)


def test_a_random_model_makes_only_valid_calls(family):
    word = TEXT | {"pattern": '^[a-c"]{2}$'}
    schema = record(word=word, few={"$ref": "#/$defs/few"}, flag=FLAG, kind={"const": "x y"})
    schema["properties"] |= {"a b": {"enum": [1, "1", None]}, "pair": record(n={"const": 2})}
    schema["$defs"] = {"few": {"type": "array", "items": word, "maxItems": 2}}
    ending = dict.fromkeys(family.tokenizer.encode("</think>[/THINK]<channel|><|end|>"), 0)
    bias = {token: 100 for token in ending if token > 256}
    tool = Tool("f", "F.", schema)
    for seed in range(12):
        sampling = Sampling(temperature=2, seed=seed, logit_bias=bias)
        request = asking(tools=[tool], tool_choice=tool, sampling=sampling, max_tokens=400)
        vars(family.runner).pop("forward", None)
        [answer] = Lockstep(family.runner).run(request)
        [(_, arguments)] = answer.calls
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    "script",
    [
        "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}",
        "<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.clock<|message|>{}<|call|>",
    ],
)
def test_harmony_is_also_read_with_the_recipient_after_the_channel(zoo, script):
    answer = answer_to(Family(zoo, "gptoss").runner, asking(), script)
    assert outcome(answer) == ("", "Wait." * ("Wait" in script), [call("clock")], "tool_calls")


def test_harmony_has_a_line_for_each_message_of_reasoning(zoo):
    script = "<|end|><|start|>assistant".join(
        f"<|channel|>{each}" for each in ("analysis<|message|>a",) * 2 + ("final<|message|>b",)
    )
    assert outcome(answer_to(Family(zoo, "gptoss").runner, asking(), script))[:2] == ("a\na", "b")


def test_gemma_may_write_none_for_null(zoo):
    script = "<|tool_call>call:clock{a:None,None:[None]}<tool_call|>"
    answer = answer_to(Family(zoo, "gemma4_v5").runner, asking(), script)
    assert answer.calls == [call("clock", **{"a": None, "None": [None]})]


@cache
def chat_templates():
    """All but those for images, which take only lists of parts."""
    names = (each.stem for each in sorted(PUBLISHED.glob("*.jinja")))
    return [e for e in names if not re.search("training|idefics|llava|smolvlm", e)]


def test_every_published_template_shows_the_tools_and_all_calls_and_results():
    calls = [
        ToolCall(id=f"call_{each}", name=EDIT.name, arguments=json.dumps({"code": f"given{each}"}))
        for each in range(2)
    ]
    results = [Message("tool", f"result{i}", tool_call_id=e.id) for i, e in enumerate(calls)]
    answer = Message("assistant", "preamble", reasoning="thought", tool_calls=calls)
    request = asking([*QUESTION, answer, *results], tools=[EDIT, CLOCK])
    assert len(chat_templates()) > 100
    for name in [*chat_templates(), "mistral-list"]:
        chat = Chat(byte_tokenizer(template=source_of(name)), ChatSettings(), Limits())
        prompt = chat.prepare(request).prompt
        wanted = ("clock", "Edits.", "given0", "given1", "result0", "result1")
        assert [each for each in wanted if each not in prompt] == [], name
