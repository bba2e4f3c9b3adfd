"""A miswired draft still gives the right text, so these tests look at what is accepted."""

import pytest
import torch

from drafter_svc.settings import Method
from draftwire import Request, Sampling
from draftwire.models.runner import ModelRunner
from draftwire.models.shortcut import Shortcut
from draftwire.settings import ModelSettings
from draftwire.weights.formats import ROUNDED
from tests.support.drafts import drafter_for
from tests.support.lockstep import Lockstep, fixed, greedy, model_drafter
from tests.support.models import prefill, stock_greedy, variants

CHAIN = fixed(4, 1)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"seed": 0}, {"seed": 5, "temperature": 2, "top_p": 0.7}, {"top_k": 20}],
    ids=str,
)
def test_the_target_drafting_for_itself_is_always_accepted(zoo, options):
    pair = Lockstep(zoo.target)
    pair.attach(model_drafter(zoo.target, CHAIN), max_nodes=CHAIN.nodes)
    sampling = Sampling(**options)
    results = pair.run(*(Request(range(n), max_tokens=41, sampling=sampling) for n in (1, 16, 50)))
    assert [result.usage.acceptance_length for result in results] == [5, 5, 5]


def test_all_sequences_share_one_pass_for_each_level(zoo):
    pair, drafter, sizes = Lockstep(zoo.target), model_drafter(zoo.target, CHAIN), []
    states = drafter.model.states
    drafter.model.states = lambda spans: sizes.append(len(spans)) or states(spans)
    pair.attach(drafter, max_nodes=CHAIN.nodes)
    pair.run(*[greedy([1, 2], 6)] * 3)
    assert sizes == [3] * 5  # the prefill, and four levels


@pytest.mark.parametrize(("target", "draft"), [(259, 400), (400, 259)])
def test_embedding_tables_may_be_padded_to_different_sizes(zoo, target, draft):
    name, prompt = zoo.model(vocab_size=target), (1, target - 1)
    pair = Lockstep(name)
    attached = pair.attach(model_drafter(zoo.model(vocab_size=draft)))
    result, sampled = pair.run(greedy(prompt, 30), Request(prompt, max_tokens=30))
    assert result.tokens == stock_greedy(name, prompt, 30)
    assert min(result.usage.drafted_steps, sampled.usage.drafted_steps) > 20
    assert attached.connection in pair.loop.drafters.connections


def test_a_draft_whose_logits_are_not_finite_sends_empty_trees(zoo):
    pair, drafter = Lockstep(zoo.target), model_drafter(zoo.draft)
    states = drafter.model.states
    drafter.model.states = lambda spans: states(spans) * torch.nan
    pair.attach(drafter)
    [result] = pair.run(greedy((1, 2), 9))
    assert result.tokens == stock_greedy(zoo.target, (1, 2), 9)
    assert result.usage.acceptance_length is None


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({}, None),
        ({"rounds": True}, 5),
        ({"rounds": True, "bits": 8}, 8),
        ({"method": Method.SELF}, 4),
    ],
    ids=str,
)
def test_a_draft_is_held_in_the_bits_that_suit_it(zoo, options, bits):
    runner = drafter_for(zoo.target, zoo.draft, **options).model
    assert runner.weight_bytes == runner.model.held_bytes(ROUNDED[bits](torch.bfloat16))


@pytest.mark.parametrize("variant", variants(5))
def test_a_drafts_shortcut_is_taken_only_where_it_gives_the_same_logits(zoo, variant):
    settings = ModelSettings(zoo.model(**variants(5)[variant]))
    draft, target = (ModelRunner(settings, draft=each) for each in (True, False))
    plain = "llama", "mistral", "qwen2", "qwen3-yarn", "glm4", "smollm3", "qwen3-moe", "mixtral"
    assert isinstance(draft.passes, Shortcut) == variant.startswith(plain)
    for tokens in (range(3), range(200)):
        assert torch.equal(
            *(prefill(each, [*tokens], [(-1, 4), (-1, 5)]) for each in (draft, target))
        )
