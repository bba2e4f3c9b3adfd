"""The same tokens as transformers, and the same with any drafter, tree or batch."""

import asyncio
import random

import pytest
from transformers import AutoTokenizer

from drafter_svc.settings import DrafterSettings
from draftwire import AsyncClient, Guide, Message, Request, Sampling, Usage
from draftwire.settings import ModelSettings
from draftwire_cli.launcher import launch
from tests.support.lockstep import Lockstep, fixed, greedy, model_drafter
from tests.support.models import stock_greedy
from tests.support.schemas import TASKS, is_valid
from tests.support.services import running_drafter, running_verifier
from verifier_svc.settings import VerifierSettings

SHAPES = {
    "one-node": fixed(1, 1),
    "chain": fixed(7, 1),
    "fan": fixed(1, 12),
    "binary": fixed(3, 2, 14),
    "large": fixed(6, 5, 40),
    "pruned": fixed(8, 4, 16, min_score=0.002),
    "sparing": fixed(4, 2, min_score=0.1),
}
PROMPTS = [tuple(random.Random(n).choices(range(259), k=n)) for n in (1, 2, 15, 16, 33, 100)]
MIXED = [
    Sampling(temperature=0),
    Sampling(seed=0),
    Sampling(seed=1, temperature=0.6, top_k=20),
    Sampling(seed=2**64 - 1, temperature=1.4, top_p=0.8),
    Sampling(seed=1, min_p=0.1),
    Sampling(top_k=5),
]
PERSON = TASKS["a person and their address"]
GUIDED = Request(
    [Message("user", "Describe a person in JSON.")],
    max_tokens=100,
    sampling=Sampling(temperature=0.8, seed=0),
    guide=Guide(json_schema=PERSON),
)


def processes(target, draft, limits, **options):
    verifier = VerifierSettings(ModelSettings(target, **options), port=0, draft_port=0, http_port=0)
    return launch(verifier, DrafterSettings(ModelSettings(draft), limits=limits))


async def generate_all(address, requests):
    async with AsyncClient(address) as client:
        return await asyncio.gather(*map(client.generate, requests))


def accepted(results):
    return sum((result.usage for result in results), Usage()).accepted_tokens


async def test_smollm2_through_two_processes_equals_transformers_in_fp32():
    target, draft = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
    questions = [
        "What is the capital of France?",
        "Write a Python function that reverses a linked list.",
        "Repeat this exactly: 你好，世界 🙂🎉",  # noqa: RUF001 - Chinese punctuation
        "Summarise: " + "The tide rose over the flats, and the birds moved inland. " * 12,
    ]
    requests = [greedy([Message("user", q)], 48, return_prompt_token_ids=True) for q in questions]
    with processes(target, draft, fixed(4, 2, nodes=5)) as services:
        together = await generate_all(services.address, requests)
        [alone] = await generate_all(services.address, requests[1:2])
        [guided] = await generate_all(services.address, [GUIDED])

    tokenizer = AutoTokenizer.from_pretrained(target)
    for question, result in zip(questions, together, strict=True):
        turns = [{"role": "user", "content": question}]
        prompt = tuple(tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids)
        expected = stock_greedy(target, prompt, 48)
        assert (result.prompt_token_ids, result.token_ids) == (prompt, expected)
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert {result.finish_reason for result in together} == {"stop", "length"}
    assert alone.token_ids == together[1].token_ids
    assert alone.usage.acceptance_length > 2
    assert alone.usage.cached_tokens == 32
    assert is_valid(PERSON, guided.text)
    assert guided.usage.acceptance_length > 1.5


@pytest.fixture(scope="module")
def verifier_process(zoo):
    """Gives its two addresses."""
    settings = ModelSettings(zoo.target, prefill_chunk=24, max_batch=4)
    addresses = {}
    with launch(
        VerifierSettings(settings, port=0, draft_port=0, http_port=0),
        None,
        show=lambda _, status: addresses.update(status.addresses),
    ):
        yield addresses


@pytest.mark.parametrize("shape", SHAPES)
async def test_tiny_models_through_two_processes_equal_transformers(zoo, verifier_process, shape):
    """The verifier is a child process, and this one is the drafter."""
    address, requests = verifier_process["--port"], [greedy(prompt, 60) for prompt in PROMPTS]
    async with running_drafter(zoo.draft, verifier_process["--draft-port"], SHAPES[shape]):
        for size in (1, 2, len(requests)):
            results = []
            for start in range(0, len(requests), size):
                results += await generate_all(address, requests[start : start + size])
            expected = [stock_greedy(zoo.target, prompt, 60) for prompt in PROMPTS]
            assert [result.token_ids for result in results] == expected
            assert accepted(results) > 30


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_each_request_of_a_mixed_batch_is_as_it_would_be_alone_and_plain(zoo, family, shape):
    pairs = zip(PROMPTS, MIXED, strict=True)
    requests = [Request(prompt, max_tokens=30, sampling=sampling) for prompt, sampling in pairs]
    pair = Lockstep(zoo.model(family), prefill_chunk=24)
    alone = [pair.run(request)[0].tokens for request in requests[:-1]]
    drafter = model_drafter(zoo.model(family, noise=0.02), SHAPES[shape])
    pair.attach(drafter, max_nodes=SHAPES[shape].nodes)
    results = pair.run(*requests)
    assert [result.tokens for result in results[:-1]] == alone
    assert all(result.usage.accepted_tokens for result in results)


async def test_a_seed_gives_the_same_answer_with_a_drafter_without_one_and_in_company(zoo):
    seeded, other_seed, *others = (
        Request("hello", max_tokens=100, sampling=Sampling(temperature=0.9, top_p=0.95, seed=seed))
        for seed in (0, 1, None, None)
    )
    async with running_verifier(zoo.target) as ports:
        [plain] = await generate_all(ports["--port"], [seeded])
        async with running_drafter(zoo.draft, ports["--draft-port"]):
            [drafted] = await generate_all(ports["--port"], [seeded])
            company = await generate_all(ports["--port"], [*others, other_seed, seeded])
    for result in (drafted, company[-1]):
        assert (result.token_ids, result.text) == (plain.token_ids, plain.text)
        assert result.usage.accepted_tokens > 0
    assert plain.usage.acceptance_length is None
    assert len({result.token_ids for result in company}) == 4
