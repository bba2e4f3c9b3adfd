"""A verifier that breaks the protocol costs a drafter that stream, and nothing else."""

import asyncio
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from drafter_svc.methods.loading import load_drafter
from draftwire import AsyncClient, Sampling
from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import Close, Open, Prices, Verdict, Welcome
from draftwire.protocol.wire import speculation as wire
from draftwire.sampling.rules import Rules
from draftwire.serving.listener import Listener
from draftwire.v1.speculation_pb2 import SpeculateRequest, SpeculateResponse
from tests.support.fuzzing import mutated
from tests.support.lockstep import Lockstep, greedy
from tests.support.models import is_all_returned, stock_greedy
from tests.support.services import drafter_settings, running_drafter_with, running_verifier

PROMPT = (9, 8, 7)
WELCOME = Welcome("bad", 259, 9, 32, True)
RULES = Rules(sampling=Sampling(top_k=5, presence_penalty=1))
OPEN = Open(0, PROMPT * 2, 6, RULES, "", prediction=(1, 2))
FIRST = Verdict(0, 1, (), (5,), 4, Prices((0.1, 0.2), 1.0), 1)


def encoded(*events):
    return wire.encode_verifier_events(events)


def too_hot():
    message = SpeculateResponse.FromString(encoded(replace(OPEN, sequence_id=1)))
    message.events[0].open.sampling.temperature = -1
    return message.SerializeToString()


FAULTS = {
    "malformed open": too_hot(),
    "not in its tree": encoded(FIRST._replace(path=(40,))),
    "outside the vocabulary": encoded(FIRST._replace(tokens=(259,))),
    "opened twice": encoded(OPEN),
    "not a SpeculateResponse": b"\xff\xff",
}


@asynccontextmanager
async def scripted_verifier(message):
    """Sends it once a sequence is ready. Gives its address, and a future of what comes next."""
    listener, outcome = Listener(), asyncio.get_running_loop().create_future()

    async def speculate(_, context):
        await context.read()
        await context.write(wire.encode_welcome(WELCOME))
        await context.write(encoded(OPEN))
        found = []
        try:
            for wanted, then in (("ready", message), ("tree", b"")):
                while wanted not in found:
                    events = getattr(await context.read(), "events", None)
                    if events is None:
                        return
                    found += [each.WhichOneof("event") for each in events]
                await context.write(then)
        finally:
            if not outcome.done():
                outcome.set_result("tree" in found)

    handler = grpc.stream_stream_rpc_method_handler(speculate, SpeculateRequest.FromString)
    service = "draftwire.v1.SpeculationService", {"Speculate": handler}
    listener.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*service)])
    async with listener.listening("127.0.0.1", 0, "--port", None) as address:
        yield address, outcome


@pytest.mark.parametrize("fault", [*FAULTS, "an event of a later version"])
async def test_only_the_bad_stream_is_dropped(zoo, fault, caplog):
    newer = SpeculateResponse(events=[{"sequence_id": 0}]).SerializeToString() + encoded(FIRST)
    async with (
        running_verifier(zoo.target) as ports,
        scripted_verifier(FAULTS.get(fault, newer)) as (address, has_drafted),
        AsyncClient(ports["--port"]) as client,
    ):
        own = drafter_settings(zoo.draft, address)
        async with running_drafter_with(replace(own, verifiers=(address, ports["--draft-port"]))):
            assert await has_drafted == (fault not in FAULTS)
            answer = await client.generate(greedy(PROMPT, 100))
    assert answer.token_ids == stock_greedy(zoo.target, PROMPT, 100)
    assert answer.usage.accepted_tokens
    assert (fault in caplog.text) == (fault in FAULTS)


def test_no_random_event_fails_a_step_or_keeps_a_page(zoo):
    method = load_drafter(drafter_settings(zoo.draft, "127.0.0.1:1", with_lookup=True))
    engine, outcomes = Lockstep(zoo.target).attach(method).engine, set()
    script = [OPEN, FIRST, FIRST._replace(step=2, path=(0,)), Close(0, "", (1, 2))]
    whole = [*map(encoded, script)]

    @settings(max_examples=1500)
    @given(st.data(), st.integers(0, len(script)), st.lists(st.sampled_from(whole), max_size=2))
    def check(data, at, more):
        messages, faults = [wire.encode_welcome(WELCOME), *whole[:-1], *more, whole[-1]], []
        messages[at] = data.draw(mutated(messages[at]))
        with suppress(DecodeError, ProtocolError), ExitStack() as stack:
            welcome = wire.decode_welcome(SpeculateResponse.FromString(messages[0]))
            session = engine.new_session(
                welcome, wire.encode_drafter_events, np.random.default_rng(0)
            )
            engine.attach(session)
            stack.callback(engine.detach, session)
            for each in map(SpeculateResponse.FromString, messages[1:]):
                engine.receive(session, wire.decode_verifier_events(each), faults.append)
                while engine.work():
                    pass
            outcomes.add(bool(faults))
        assert is_all_returned(method.model.model.pool)

    check()
    assert outcomes == {False, True}
