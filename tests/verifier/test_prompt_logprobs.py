"""The logprobs of a prompt's own tokens."""

from random import Random

import pytest
import torch

from tests.support.lockstep import Lockstep, greedy, model_drafter
from tests.support.models import stock_logits
from verifier_svc.engine.scheduler import MOST_SCORED


def assert_as_in_transformers(name, answer):
    tokens, scores = answer.sequence.prompt.tokens, answer.sequence.prompt.scores
    expected = stock_logits(name, tokens).log_softmax(-1)[:-1]
    own = expected[range(len(expected)), tokens[1:]]
    torch.testing.assert_close(torch.tensor([e.logprob for e in scores]), own, atol=1e-3, rtol=0)
    assert [[t for t, _ in e.top] for e in scores] == expected.topk(2).indices.tolist()


@pytest.mark.parametrize("chunk", [7, 1024])
@pytest.mark.parametrize("length", [1, 2, 16, 17, 300])
def test_they_are_the_models_whatever_the_cache_and_the_batch_hold(zoo, length, chunk):
    prompt, pair = (
        Random(0).choices(range(256), k=length),
        Lockstep(zoo.target, prefill_chunk=chunk),
    )
    pair.attach(model_drafter(zoo.draft))
    [before, beside] = pair.run(greedy(prompt, 9), greedy([1, 2], 30))
    rows, forward = [], pair.target.forward
    pair.target.forward = lambda spans: rows.append([*spans]) or forward(spans)
    running = pair.submit(greedy([1, 2], 30))
    pair.step()
    other = pair.submit(greedy(prompt[::-1], 1, prompt_logprobs=2))
    samples = pair.submit_samples(greedy(prompt, 9, prompt_logprobs=2, samples=3))
    pair.run()
    for answer in (other, *samples):
        assert_as_in_transformers(zoo.target, answer)
    assert [each.output for each in (running, *samples)] == [beside.output, *[before.output] * 3]
    most = max(sum(e.logit_rows - len(e.branches) for e in spans) for spans in rows)
    assert most <= MOST_SCORED + 5  # and a root for each sequence


def test_a_preempted_prompt_is_scored_once(zoo):
    prompt, pair = Random(1).choices(range(256), k=90), Lockstep(zoo.target, prefill_chunk=20)
    answer = pair.submit(greedy(prompt, 3, prompt_logprobs=2))
    for paused in (False, False, True, False, True, False):
        pair.engine.scheduler.set_paused([answer.sequence], paused)
        pair.step()
    pair.run()
    assert answer.sequence.preempted
    assert_as_in_transformers(zoo.target, answer)
