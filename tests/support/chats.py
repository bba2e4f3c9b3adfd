"""Tiny models that chat, and that give whatever answer a test has written for them."""

import json
from dataclasses import replace

from draftwire import Message, Request, Tool
from draftwire.sampling.tree import Tree
from tests.support.lockstep import GREEDY, Lockstep, ScriptedDrafter
from tests.support.models import END
from tests.support.schemas import TEXT, record

DEPTH = 5
QUESTION = [Message("user", "Weather?")]
WEATHER = Tool("weather", "Of a city.", record(city=TEXT))
CLOCK = Tool("clock")
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# As SmolLM3's, it asks for calls in JSON, and leaves them out of the history.
TEMPLATE = (
    "{% if tools %}<tool_call>{% for t in tools %}{{ t.function.name }}{% endfor %}{% endif %}"
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% if reasoning_effort == 'high' %}<think>\n"
    "{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def chat_model(zoo, template=TEMPLATE, added=TAGS, special=()):
    chat = {"template": template, "added": added, "special": special}
    return zoo.model(eos_token_id=END, vocab_size=280, max_position_embeddings=8192, chat=chat)


def asking(messages=QUESTION, **options):
    return Request(messages, **{"tools": [WEATHER, CLOCK], "sampling": GREEDY} | options)


def call(name, **arguments):
    return name, json.dumps(arguments, ensure_ascii=False)


def written(name, **arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def tokens_of(tokenizer, *parts):
    """A part in a list is spelled out byte by byte, even where it names a token."""
    texts = [each for part in parts for each in ([part] if isinstance(part, str) else part[0])]
    return [token for each in texts for token in tokenizer.encode(each, add_special_tokens=False)]


def dictate(runner, answer, prompt_length):
    """From now on the model prefers these tokens after a prompt, and then its end token."""
    forward = type(runner).forward

    def scripted(spans):
        logits = forward(runner, spans).clone()
        places = [span.positions[row] for span in spans for row in span.rows_with_logits]
        for row, position in enumerate(places):
            rest = answer[max(0, position + 1 - prompt_length) :]
            logits[row, rest[0] if rest else END] += 1000
        return logits

    runner.forward = scripted


class _ShiftedDrafter(ScriptedDrafter):
    """Its first chain is short, which moves the boundary of every later step."""

    def __init__(self, script, first):
        super().__init__(script)
        self._lengths = [first]

    def draft(self, sequences):
        [tree], end = super().draft(sequences), self._lengths.pop() if self._lengths else None
        return [Tree(tree.parents[:end], tree.tokens[:end], tree.scores[:end])]


def answer_to(runner, request, *parts, shift=None):
    """The answer of a model that wants to write these parts. With `shift`, it is drafted."""
    pair, wanted = Lockstep(runner), tokens_of(runner.checkpoint.tokenizer, *parts)
    answer = pair.submit(replace(request, max_tokens=request.max_tokens or len(wanted) + 40))
    dictate(runner, wanted, len(prompt := answer.sequence.prompt.tokens))
    if shift is not None:
        pair.attach(_ShiftedDrafter([*prompt, *wanted, END], shift), max_nodes=DEPTH)
    pair.run()
    answer.is_as_dictated = answer.tokens == (*wanted, END)
    return answer


def at_every_boundary(runner, request, *parts):
    """The plain answer, once every way to group its tokens in steps has given the same."""
    plain, boundaries = answer_to(runner, request, *parts), set()
    for shift in range(DEPTH + 1):
        drafted = answer_to(runner, request, *parts, shift=shift)
        assert drafted.output == plain.output
        assert max(len(step.tokens) for step in drafted.steps) > min(DEPTH, len(plain.tokens) - 9)
        boundaries |= {step.usage.completion_tokens for step in drafted.steps}
    assert boundaries == {*range(1, len(plain.tokens) + 1)}
    return plain


def outcome(answer):
    return answer.reasoning, answer.text, answer.calls, answer.steps[-1].finish_reason
