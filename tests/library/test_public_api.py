import subprocess
import sys

import pytest

from draftwire import Client, Guide, Message, Request, RequestError, Sampling, Usage
from draftwire.protocol.wire.generation import decode_chunk, decode_request, encode_request
from draftwire.v1 import generation_pb2 as pb


def test_importing_the_client_and_the_command_does_not_import_torch():
    code = "import sys, draftwire, draftwire_cli.app; print({'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_acceptance_length_sums_before_dividing_and_is_absent_without_a_draft():
    total = Usage(accepted_tokens=3, drafted_steps=1) + Usage(accepted_tokens=1, drafted_steps=7)
    assert total.acceptance_length == 1.5
    assert Usage(steps=5).acceptance_length is None


@pytest.mark.parametrize("prompt", ["text", [Message("user", "hi")], [0, 5]], ids=str)
def test_a_request_survives_the_wire_with_its_zeros(prompt):
    request = Request(prompt, max_tokens=3, sampling=Sampling(temperature=0, seed=0), plain=True)
    assert decode_request(encode_request(request)) == request


@pytest.mark.parametrize(
    "guide", [Guide(regex=""), Guide(choice=["", "a"]), Guide(json_schema={})], ids=str
)
def test_every_setting_survives_the_wire(guide):
    penalties = {"repetition_penalty": 1.1, "presence_penalty": -1, "frequency_penalty": 0.3}
    request = Request(
        "text",
        sampling=Sampling(logit_bias={0: 0, 7: -0.1}, **penalties),
        stop=["a", "é"],
        stop_token_ids=[0],
        min_tokens=2,
        ignore_eos=True,
        logprobs=0,
        samples=3,
        guide=guide,
        cache_salt="tenant",
        profile=True,
    )
    assert decode_request(encode_request(request)) == request


def test_none_means_unset_and_a_guide_must_be_one():
    assert Request("a", stop=None, sampling=Sampling(logit_bias=None)) == Request("a")
    with pytest.raises(RequestError, match="guide must be a Guide, not dict"):
        Request("a", guide={"regex": "a"})


def test_generate_refuses_to_drop_samples():
    with Client("127.0.0.1:0") as client, pytest.raises(RequestError, match="generate_all"):
        client.generate(Request("a", samples=2))


def test_unset_fields_mean_temperature_one_and_no_seed():
    request = decode_request(pb.GenerateRequest(prompt="x", sampling=pb.Sampling(top_k=5)))
    assert request == Request("x", sampling=Sampling(temperature=1, top_k=5, seed=None))


def test_a_finish_reason_from_a_later_release_reads_as_stop():
    assert decode_chunk(pb.GenerateResponse(finish_reason=99)).finish_reason == "stop"


@pytest.mark.parametrize(
    "prompt",
    ["\ud800", [2**40], [Message("user", "a"), 1], ["a"], b"a", [{"role": "user"}]],
    ids=ascii,
)
def test_a_prompt_that_cannot_be_encoded_is_a_request_error(prompt):
    with Client("127.0.0.1:0") as client, pytest.raises(RequestError, match="cannot be sent"):
        client.generate(Request(prompt))
