"""Any mix of request settings, trees, predictions, caches and preemption changes nothing."""

from collections import Counter
from dataclasses import replace
from itertools import cycle
from random import Random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from drafter_svc.settings import Method
from draftwire import Guide, Message, Request, Sampling, Tool
from draftwire.models.runner import ModelRunner
from draftwire.settings import ModelSettings
from tests.support import drafts
from tests.support.chats import TEMPLATE
from tests.support.lockstep import Lockstep, fixed, simulate_a_large_target
from tests.support.models import END, SPECIAL_CACHES, is_all_returned, scarce_pool

CONTEXT = 96
WINDOWED = {"sliding_window": 6, "use_sliding_window": True}
WINDOWED["layer_types"] = ["sliding_attention", "full_attention"]
PAIR = {"type": "array", "items": {"enum": [1, "é", None]}, "maxItems": 3}
GUIDES = [
    Guide(regex="([a-d]{1,4}[ é🙂])+"),
    Guide(choice=["yes", "yes, and more", "中文"]),
    Guide(json_schema={"type": "object", "properties": {"a": PAIR}, "required": ["a"]}),
]
CHAT = ("template", TEMPLATE), ("added", ("</think>", "<tool_call>"))
REASONED, CALLING = END + 1, END + 2  # those two tokens
ARGUMENTS = {"type": "object", "properties": {"a": {"enum": [1, "é"]}}}
TOOLS = [Tool("f", strict=True), Tool("g", parameters=ARGUMENTS, strict=True)]


def some(rng, **options):
    return {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.35}


def as_chat(rng, request):
    """A random model ends its reasoning, and starts a call, only if those tokens are favoured."""
    bias = {REASONED: 3.5, CALLING: 3, END: 1}
    return replace(
        request,
        prompt=[Message("user", rng.choice("abc") * rng.choice([1, 6]))],
        max_tokens=rng.choice([request.max_tokens, CONTEXT, CONTEXT]),
        sampling=replace(request.sampling, logit_bias=bias),
        reasoning_effort=rng.choice(["high", "high", "none"]),
        tools=(tools := rng.choice([TOOLS, TOOLS, TOOLS, []])),
        tool_choice=rng.choice(["auto", "required", TOOLS[1], "none"]) if tools else "auto",
        parallel_tool_calls=rng.random() < 0.5,
    )


def draw_request(rng, earlier, plain):
    prompt = rng.choices(range(259), k=rng.choice([1, 5, 16, 32, 40]))
    if earlier and rng.random() < 0.6:
        prompt = (rng.choice(earlier) + prompt)[: rng.choice([16, 17, 48, 60, CONTEXT - 2])]
    favoured = dict.fromkeys(rng.sample(range(259), 5), 6.0)
    sampling = Sampling(
        seed=rng.randrange(3),
        **some(
            rng,
            temperature=[0, 0, 0.5, 1.4],
            top_k=[1, 8],
            top_p=[0.5, 0.9],
            min_p=[0.1],
            repetition_penalty=[0.7, 1.5],
            presence_penalty=[-1, 1.5],
            frequency_penalty=[-0.5, 0.8],
            logit_bias=[favoured, favoured | {END: 6}],
        ),
    )
    request = Request(
        prompt,
        max_tokens=(most := rng.choice([1, 2, 20, 45, 45])),
        sampling=sampling,
        profile=True,
        **some(
            rng,
            min_tokens=[1, most // 2, most],
            logprobs=[0, 4],
            prompt_logprobs=[2],
            guide=GUIDES,
            samples=[2, 3],
            cache_salt=["a"],
        ),
    )
    if rng.random() < 0.3:
        request = as_chat(rng, request)
    elif not request.guide:
        request = replace(request, **some(rng, ignore_eos=[True]))
    # Stops are taken from the answer itself, so that they are met.
    [free] = plain.run(request)
    start = rng.randrange(len(free.text) + 1)
    stops = [[text] for length in (1, 2, 5) if (text := free.text[start : start + length])]
    ends = [] if request.guide or request.tools else [rng.choice(free.tokens)]
    return replace(request, **some(rng, stop=stops or [[]], stop_token_ids=[ends]))


def draw_prediction(rng, answer):
    """None, the answer itself, or the answer with few or many edits."""
    edits = rng.choice([None, None, 0, 0.1, 0.6])
    runs = ([t] if rng.random() >= (edits or 0) else [t ^ 1] * rng.randrange(3) for t in answer)
    return [] if edits is None else [token % 259 for run in runs for token in run]


def holder_of_pages(drafter):
    while drafter and not hasattr(drafter, "pool"):
        drafter = getattr(drafter, "model", None)
    return drafter


def play(name, ways, rounds, pages=(6, 8, 12, 40)):
    """Holds each way of drafting to plain decoding, so many times. Counts what came about."""
    seen, methods = Counter(), cycle(ways)
    plain = Lockstep(name, max_context=CONTEXT, prefix_cache=False)
    target = ModelRunner(ModelSettings(name, max_context=CONTEXT))

    @settings(max_examples=rounds * len(ways), phases=[Phase.generate])
    @given(st.integers())
    def check(seed):
        rng, earlier, runs, method = Random(seed), [], [], next(methods)
        limits = fixed(rng.randint(1, 5), rng.randint(1, 3), rng.randint(1, 12))
        drafter = drafts.drafter_for(name, limits=limits, **ways[method])
        holders = [each for each in (target, holder_of_pages(drafter)) if each]
        for holder in holders:
            runner = getattr(holder, "_runner", holder)
            holder.pool = scarce_pool(runner, rng, rng.choice(pages), CONTEXT)
            holder.prefill_chunk = rng.choice([3, 16, 96])
        planned, overlap = rng.random() < 0.6, rng.random() < 0.6
        pair = Lockstep(target, max_batch=4, overlap=overlap)
        pair.attach(drafter, max_nodes=limits.nodes, planned=planned)
        pair.dawdling = rng.choice([None, rng])
        for _ in range(5):
            request = draw_request(rng, earlier, plain)
            if is_repeat := bool(runs) and rng.random() < 0.25:
                request = rng.choice(runs)[0]
            expected = [plain.submit(request, index) for index in range(request.samples)]
            plain.run()
            results = pair.submit_samples(request, draw_prediction(rng, expected[0].tokens))
            runs += [(request, *each, is_repeat) for each in zip(expected, results, strict=True)]
            earlier.append(expected[-1].sequence.tokens)
            for _ in range(rng.choice([0, 2, 12, 30])):
                pair.step()
        pair.run()

        assert all(is_all_returned(each.pool) for each in holders)
        for request, expected, result, is_repeat in runs:
            assert result.output == expected.output
            assert result.sequence.prompt.scores == expected.sequence.prompt.scores
            if result.usage.accepted_tokens:
                seen.update(name for name, value in vars(request).items() if value)
                seen[method] += 1
                seen["planned, with overlap"] += planned and overlap
                seen["drafted ahead"] += bool(result.steps[-1].profile.early_steps)
                seen["preempted"] += result.sequence.preempted
                seen["asked before"] += is_repeat
                seen["predicted"] += bool(result.usage.accepted_prediction_tokens)
                seen["cached"] += bool(result.usage.cached_tokens)
                seen["met a stop string"] += result.sequence.stops.found
                seen["called a tool"] += bool(result.calls)
                seen["went on after reasoning"] += bool(result.reasoning and result.text)
                seen["met an end token"] += result.tokens[-1] in result.sequence.rules.end_tokens

    check()
    return seen


@pytest.mark.timeout(1200)  # it takes over half of the usual limit
def test_no_method_changes_a_token_text_logprob_or_finish_reason(zoo, monkeypatch):
    simulate_a_large_target(monkeypatch, row=0.01)
    name, ways = drafts.family(zoo, chat=CHAT)
    seen = play(name, {each: ways[each] for each in drafts.METHODS}, rounds=14)
    assert len(seen) == 27 + len(drafts.METHODS)
    assert min(seen.values()) >= 5, seen


@pytest.mark.parametrize("family", SPECIAL_CACHES)
def test_no_kind_of_cache_changes_them_either(zoo, monkeypatch, family):
    simulate_a_large_target(monkeypatch, row=0.01)
    name, near = (zoo.model(family, eos_token_id=END, chat=CHAT, noise=e) for e in (0.0, 0.02))
    ways = {
        "model-with-lookup": {"draft": near, "method": Method.MODEL, "with_lookup": True},
        "dflash": {"draft": drafts.dflash(name, layers=WINDOWED)},
    }
    if family in ("qwen3_5_text", "deepseek_v3"):
        name = drafts.with_mtp(name)
        ways["mtp"] = {"draft": name}
    seen = play(name, ways, rounds=3, pages=(6, 7, 9))
    assert all(seen[each] for each in (*ways, "cached", "preempted", "samples")), seen
