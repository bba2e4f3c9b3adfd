"""Stop strings, end tokens and min_tokens, at every position of a step."""

import pytest

from draftwire import RequestError
from tests.support.lockstep import Lockstep, ScriptedDrafter, greedy
from tests.support.models import END, byte_tokenizer

BYTES, PROMPT = byte_tokenizer(), [0]


@pytest.fixture(scope="module")
def speaker(zoo):
    """Runs a target that prefers to say `script`: plainly, and with that script as its draft."""
    runner = Lockstep(zoo.model(eos_token_id=END), prefix_cache=False).target
    forward = runner.forward

    def run(script, max_tokens=40, **options):
        tokens = PROMPT + BYTES.encode(script) + [END] * 50

        def scripted(spans):
            logits, [span] = forward(spans).clone(), spans
            for row, token in enumerate(tokens[span.start + 1 :][: len(logits)]):
                logits[row, token] += 100
            return logits

        runner.forward, request = scripted, greedy(PROMPT, max_tokens, logprobs=1, **options)
        pair = Lockstep(runner)
        [plain] = pair.run(request)
        pair.attach(ScriptedDrafter(tokens), max_nodes=5)
        [drafted] = pair.run(request)
        assert drafted.output == plain.output
        assert drafted.usage.completion_tokens == len(drafted.tokens) == len(drafted.scores)
        # The target gives every sixth token itself, and the one that reaches max_tokens.
        guessed = [n for n in range(len(plain.tokens)) if n % 6 and n + 1 < max_tokens]
        assert drafted.usage.accepted_tokens == len(guessed)
        return drafted

    return run


@pytest.mark.parametrize("lead", range(8))
@pytest.mark.parametrize("stop", ["#", "STOP", "a stop longer than a step", "🙂中"], ids=ascii)
def test_the_text_ends_before_a_stop_string(speaker, lead, stop):
    result = speaker("-" * lead + stop + " and more", stop=["never", stop])
    assert (result.text, result.steps[-1].finish_reason) == ("-" * lead, "stop")
    assert len(result.tokens) == lead + len(stop.encode())


@pytest.mark.parametrize(
    ("script", "options", "text", "reason"),
    [
        ("aSTOxSTSTOP!", {"stop": "STOP"}, "aSTOxST", "stop"),
        ("aSTO", {"stop": "STOP"}, "aSTO", "stop"),
        ("aSTOP", {"stop": "STOP", "max_tokens": 4}, "aSTO", "length"),
        ("aSTOP", {"stop": "STOP", "max_tokens": 5}, "a", "stop"),
        ("xabc", {"stop": ["abc", "b"]}, "xa", "stop"),
        ("xabc", {"stop": ["bc", "abc"]}, "x", "stop"),
        ("a.b.c.d", {"stop": ".", "min_tokens": 4}, "a.b.c", "stop"),
        ("a.b.c.d", {"stop": ".", "min_tokens": 3}, "a.b", "stop"),
        ("a.b.c", {"stop": [".", "a.b!"], "min_tokens": 2}, "a.b", "stop"),
        ("ab🙂", {"max_tokens": 4}, "ab\ufffd", "length"),
        ("é🙂中🙂é", {}, "é🙂中🙂é", "stop"),
        ("abc,def", {"stop_token_ids": BYTES.encode(",")}, "abc", "stop"),
        ("ab<end>cd", {"ignore_eos": True, "max_tokens": 9}, "abcd", "length"),
        ("a<end>b,c", {"ignore_eos": True, "stop_token_ids": BYTES.encode(",")}, "ab", "stop"),
    ],
    ids=ascii,
)
def test_where_an_answer_ends(speaker, script, options, text, reason):
    result = speaker(script, **options)
    assert (result.text, result.steps[-1].finish_reason) == (text, reason)


def test_a_request_that_names_a_token_outside_the_vocabulary_is_refused(zoo):
    with pytest.raises(RequestError, match="token id 259 in stop_token_ids"):
        Lockstep(zoo.target).submit(greedy(PROMPT, 1, stop_token_ids=[259]))
