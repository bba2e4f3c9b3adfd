"""What a step and a draft's level ask of a GPU."""

import pytest

from draftwire import Guide, Request, Sampling
from tests.support import drafts
from tests.support.gpu_work import GpuWork
from tests.support.lockstep import GREEDY, Lockstep, fixed, greedy

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("gpu")]
ON_GPU = {"device": "cuda", "max_batch": 32, "max_context": 64}
LIMITS = fixed(3, 1)
METHODS = ["model", "eagle3", "mtp", "pard", "dflash"]


def start(zoo, monkeypatch, method, dtype):
    work, (target, ways) = GpuWork(monkeypatch), drafts.family(zoo)
    settings = ON_GPU | {"dtype": dtype}
    pair = Lockstep(target, prefill_chunk=128, **settings)
    drafter = drafts.drafter_for(target, **ways[method], limits=LIMITS, model=settings)
    pair.attach(drafter, max_nodes=LIMITS.nodes)
    work.skip_triton()
    return work, pair, drafter


@pytest.mark.parametrize("method", METHODS)
def test_a_step_and_a_level_take_the_same_work_for_1_and_32_requests(zoo, monkeypatch, method):
    work, pair, drafter = start(zoo, monkeypatch, method, "float32")
    steps, levels = work.each_call(pair.engine, "step"), work.each_call(drafter, "candidates")
    found = []
    for count in (1, 32):
        answers = pair.run(*(greedy((1, 2, each), 9) for each in range(count)))
        assert all(each.usage.drafted_steps for each in answers)
        found.append((steps[:], levels[:]))
        del steps[:], levels[:]
    assert found[0] == found[1]
    steps, levels = found[0]
    assert {each["replays"] for each in steps} == {1}
    assert {each["waits"] for each in steps} == {2 if drafter.features else 1}
    assert {each["waits"] for each in levels} == {1}
    assert max(each.get("replays", 0) for each in levels) == (not drafter.levels_are_free)
    assert max(each["launches"] for each in levels) < 20


@pytest.mark.parametrize("method", METHODS)
def test_nothing_is_compiled_or_captured_after_start_up(zoo, monkeypatch, method):
    """In fp16, since logits processors then need kernels of a second type."""
    work, pair, _ = start(zoo, monkeypatch, method, "float16")
    ready = set(work.programs)
    samplings = [
        GREEDY,
        Sampling(),
        Sampling(seed=1, top_k=5, top_p=0.9, min_p=0.01),
        Sampling(repetition_penalty=1.2, presence_penalty=1, frequency_penalty=1),
        Sampling(logit_bias={3: 5}),
    ]
    options = [{"logprobs": 2}, {"min_tokens": 4}, {"plain": True}, {"guide": Guide(regex="a+b")}]
    requests = [Request((1, 2), max_tokens=6, sampling=each) for each in samplings]
    answers = pair.run(*requests, *(Request((1, 2), max_tokens=6, **each) for each in options))
    assert all(each.steps[-1].finish_reason for each in answers)
    assert work.programs == ready
