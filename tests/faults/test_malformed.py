"""Malformed trees and requests: listed ones over a socket, and seeded random ones."""

import asyncio
import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import cache

import grpc
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire import AsyncClient, Request, RequestError
from draftwire.errors import ProtocolError
from draftwire.models.runner import ModelRunner
from draftwire.protocol.speculation import Draft, Hello, Ready, Verdict
from draftwire.protocol.wire import speculation as wire
from draftwire.protocol.wire.generation import decode_request, encode_request
from draftwire.sampling.tree import Proposal, Tree
from draftwire.settings import ModelSettings
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1.speculation_pb2 import SpeculateRequest, SpeculateResponse
from tests.support.fuzzing import mutated
from tests.support.lockstep import Lockstep, ScriptedDrafter, greedy
from tests.support.models import stock_greedy
from tests.support.services import running_verifier
from verifier_svc.api.http.bodies import ChatBody, CompletionBody
from verifier_svc.api.prompts import encode_prompt
from verifier_svc.limits import Limits

PROMPT, VOCABULARY, BUDGET = (2, 7, 1, 8), 259, 4
GOOD = Tree((-1, -1, 0), (5, 6, 7), (0.5, 0.25, 0.1), (Proposal(-1, (5, 6, 9), (0.5, 0.25, 0.25)),))


def proposing(tokens, probs):
    return replace(GOOD, proposals=(Proposal(-1, tokens, probs),))


MALFORMED = {
    "does not precede": replace(GOOD, parents=(-1, 2, 1)),
    "outside the vocabulary": replace(GOOD, tokens=(5, 6, VOCABULARY)),
    "must be positive": proposing((5, 6), (0.5, math.nan)),
    "sum to 1": proposing((5, 6), (0.5, 0.25)),
    "was not proposed": proposing((5, 9), (0.5, 0.5)),
    "the same token": replace(GOOD, tokens=(5, 5, 7)),
    "budget of 4": Tree((-1,) * 5, (1, 2, 3, 4, 5), (0.1,) * 5),
    "never opened": Draft(7, 1, GOOD),
    "Error parsing": b"\xff\xff",
}


@pytest.mark.parametrize("reason", MALFORMED)
async def test_the_sender_of_a_malformed_tree_is_dropped_with_the_reason(zoo, reason):
    def bad(verdict):
        if isinstance(fault := MALFORMED[reason], bytes):
            return fault
        return encoded(fault if isinstance(fault, Draft) else Draft(0, verdict.step, fault))

    async with (
        running_verifier(zoo.target, draft_timeout=3600) as ports,
        AsyncClient(ports["--port"]) as client,
        grpc.aio.insecure_channel(ports["--draft-port"]) as channel,
    ):
        method = "/draftwire.v1.SpeculationService/Speculate"
        call = channel.stream_stream(method, response_deserializer=SpeculateResponse.FromString)()
        hello = Hello("", 2048, 1, BUDGET, fixed_budget=True)
        await call.write(wire.encode_hello(hello).SerializeToString())
        await call.read()
        answer = asyncio.create_task(client.generate(greedy(PROMPT, 300)))
        await call.read()
        await call.write(encoded(Ready(0)))
        while not (asked := [*filter(has_budget, wire.decode_verifier_events(await call.read()))]):
            pass
        await call.write(bad(asked[0]))
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert reason in await call.details()
        assert (await answer).token_ids[:40] == stock_greedy(zoo.target, PROMPT, 40)
        assert (await answer).usage.draft_tokens == 0


def encoded(event):
    return wire.encode_drafter_events([event]).SerializeToString()


def has_budget(event):
    return isinstance(event, Verdict) and event.node_budget


@cache
def runner(name):
    return ModelRunner(ModelSettings(name))


def varied(values, odd):
    return st.just(values) | st.lists(st.sampled_from(values) | odd, max_size=5).map(tuple)


IDS = st.sampled_from([-(2**31), -2, -1, 0, 1, 2, 3, VOCABULARY - 1, VOCABULARY, 2**31 - 1])
FLOATS = st.floats(width=32)
PROPOSALS = st.builds(
    Proposal,
    st.just(-1) | IDS,
    varied((5, 6, 9), IDS),
    varied((0.5, 0.25, 0.25), FLOATS),
    st.sampled_from([0, 0, 1, 2, 2**32 - 1]),
)
PARTS = {
    "parents": varied(GOOD.parents, IDS),
    "tokens": varied(GOOD.tokens, IDS),
    "scores": varied(GOOD.scores, FLOATS),
    "proposals": st.lists(PROPOSALS, max_size=2).map(tuple),
}
TREES = st.fixed_dictionaries({}, optional=PARTS).map(lambda parts: replace(GOOD, **parts))


def assert_fit_for_a_kernel(tree):
    """Written apart from the validator, from what the kernels index and divide by."""
    nodes = list(zip(tree.parents, tree.tokens, tree.scores, strict=True))
    assert len({node[:2] for node in nodes}) == len(nodes) <= BUDGET
    for index, (parent, token, _) in enumerate(nodes):
        assert parent in range(-1, index)
        assert token in range(VOCABULARY)
    for each in tree.proposals:
        chances = dict(zip(each.tokens, each.draft_probs, strict=True))
        assert each.parent in range(-1, len(nodes))
        assert chances.keys() <= set(range(VOCABULARY))
        assert abs(sum(chances.values()) - 1) < 1e-3
        drawn = [token for parent, token, _ in nodes if parent == each.parent][each.chosen :]
        assert all(chances[token] > 0 for token in drawn)


def test_no_random_tree_reaches_a_kernel_unless_it_is_sound(zoo, monkeypatch):
    target, outcomes = runner(zoo.target), set()
    verify, expected = target.backend.sampler.verify, stock_greedy(zoo.target, PROMPT, 8)

    def checked(logits, trees, *rest):
        for tree in trees:
            assert_fit_for_a_kernel(tree)
        return verify(logits, trees, *rest)

    monkeypatch.setattr(target.backend.sampler, "verify", checked)

    @settings(max_examples=600)
    @given(st.data(), TREES, st.booleans())
    def check(data, tree, sampled):
        pair = Lockstep(target)
        drafter = pair.attach(ScriptedDrafter([]), max_nodes=BUDGET)
        answer = pair.submit(Request(PROMPT, max_tokens=8) if sampled else greedy(PROMPT, 8))
        pair.step()
        assert pair.loop.step() > 0
        sent = data.draw(mutated(encoded(Draft(0, 1, tree))))
        with suppress(DecodeError, ProtocolError):
            events = wire.decode_drafter_events(SpeculateRequest.FromString(sent))
            pair.loop.drafters.receive(drafter.connection, events)
        outcomes.add(
            (drafter.connection in pair.loop.drafters.connections, bool(answer.sequence.tree))
        )
        drafter.leave()
        pair.run()
        assert len(answer.tokens) == 8
        assert sampled or answer.tokens == expected

    check()
    assert outcomes >= {(True, True), (False, False)}  # some were used, and some dropped


def serve(target, request):
    """As the verifier would. It may refuse, but what it takes must run to its end."""
    Limits().check(request)
    tokenizer, pair = target.checkpoint.tokenizer, Lockstep(target)
    prompt = encode_prompt(request.prompt, tokenizer, vocab_size=VOCABULARY, max_context=2048)
    short = replace(request, prompt=prompt, max_tokens=2, min_tokens=0, guide=None)
    [answer] = pair.run(short)
    assert answer.steps[-1].finish_reason


def test_a_random_grpc_request_is_served_or_refused(zoo):
    outcomes, sampling = set(), {"top_k": 5, "top_p": 0.5, "logit_bias": {3: 1.0}, "seed": 1}
    whole = encode_request(Request("hi", max_tokens=3, stop=["x"], stop_token_ids=[1], logprobs=1))
    whole.sampling.MergeFrom(pb.Sampling(**sampling))

    @settings(max_examples=1000)
    @given(mutated(whole.SerializeToString()) | st.binary(max_size=20))
    def check(data):
        try:
            serve(runner(zoo.target), decode_request(pb.GenerateRequest.FromString(data)))
            outcomes.add(None)
        except (DecodeError, RequestError) as error:
            outcomes.add(type(error))

    check()
    assert outcomes == {None, DecodeError, RequestError}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | IDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "text", "regex", "choice", "schema", "7"]),
            inner | st.sampled_from(["user", "text", "json_object"]),
            max_size=3,
        )
    ),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("kind", "least"),
    [
        (ChatBody, {"messages": [{"role": "user", "content": "a"}]}),
        (CompletionBody, {"prompt": "a"}),
    ],
    ids=["chat", "completion"],
)
def test_a_random_http_body_is_served_or_refused(zoo, kind, least):
    outcomes = set()

    @settings(max_examples=1000)
    @given(st.data(), st.dictionaries(st.sampled_from([*kind.model_fields]), JSON, max_size=2))
    def check(data, fields):
        body = json.dumps(least | fields).encode()
        body = data.draw(st.just(body) | mutated(body))
        try:
            for request in kind.parse(body, Limits()).requests(Limits()):
                serve(runner(zoo.target), request)
            outcomes.add("served")
        except RequestError:
            outcomes.add("refused")

    check()
    assert outcomes == {"served", "refused"}
