"""A target that is split over several processes, which talk through gloo."""

import asyncio
import json
import signal
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import grpc
import psutil
import pytest
import torch
from transformers import AutoConfig

from draftwire import AsyncClient, Client, Request, RequestError, Sampling
from draftwire.cache.kv import KvShape
from draftwire.distributed.rank import Rank
from draftwire.errors import StartupError
from draftwire.models.causal import CausalModel
from draftwire.models.operations import Linear
from draftwire.models.runner import ModelRunner
from draftwire.models.sharding import Shard
from draftwire.settings import Dtype, ModelSettings
from draftwire.weights.formats import Format
from draftwire.weights.loader import Cut, Stored, Weights
from draftwire.weights.naming import Naming
from draftwire.weights.repository import Repository
from tests.formats.files import FILES, MIXED, with_tokenizer
from tests.scale.rank_logits import logits_and_features
from tests.support import drafts
from tests.support.compose import free_ports, wait_until
from tests.support.lockstep import Lockstep, greedy
from tests.support.models import config_of, stock_greedy, variants
from tests.support.processes import FREE_PORTS, MAIN, Service
from tests.support.services import COMMAND, running_drafter_with

PROMPT = tuple(range(40, 80))
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@contextmanager
def machines(folder, monkeypatch, count, *arguments, code):
    """Ranks with the variables that torchrun would give them, one on each of several machines."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_ports(0)[0], "WORLD_SIZE": count}
    meeting |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        ranks = []
        for index in range(count):
            for name, value in (meeting | {"RANK": index}).items():
                monkeypatch.setenv(name, str(value))
            ranks.append(stack.enter_context(Service(folder / str(index), *arguments, code=code)))
        yield ranks


def ranks_of(service):
    first = psutil.Process(service.process.pid)
    return [first, *first.children()]


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("count", [2, 4, 8, 16])
def test_llama_70b_splits_into_equal_shards_that_cover_it(count):
    config, bf16 = AutoConfig.for_model("llama", **LLAMA_70B), Format(torch.bfloat16)
    whole = CausalModel(config).held_bytes(bf16)  # it has no weights
    assert whole == 2 * (70_553_706_496 - 161 * 8192)  # less the norms, which all ranks hold
    shards = [CausalModel(config, Shard(index, count)) for index in range(count)]
    matrices = [[e.stored for e in each.operations if isinstance(e, Linear)] for each in shards]
    kv_heads = max(1, 8 // count)
    for each, own in zip(shards, matrices, strict=True):
        assert {(e.heads, e.kv) for e in each.attention} == {(64 // count, KvShape(kv_heads, 128))}
        assert [e.held_shape for e in own if "layers.79." in e.name or "lm_head" in e.name] == [
            (128256 // count, 8192),
            (8192 // count, 8192),
            *[(128 * kv_heads, 8192)] * 2,
            (8192, 8192 // count),
            *[(28672 // count, 8192)] * 2,
            (8192, 28672 // count),
        ]
        assert 1 <= each.held_bytes(bf16) * count / whole < (1.001 if count <= 8 else 1.02)
    for parts in zip(*matrices, strict=True):
        spans = sorted({(e.start, e.stop) for part in parts for e in part.cut.ranges})
        starts, stops = zip(*spans, strict=True)
        assert (*starts, parts[0].shape[parts[0].cut.axis]) == (0, *stops)


def test_a_count_that_cannot_split_the_heads_is_refused_with_those_that_can():
    with pytest.raises(StartupError, match=r"6 heads with 2 KV heads; these can: 1, 2, 6$"):
        CausalModel(config_of("llama"), Shard(0, 3))


@pytest.mark.parametrize(
    ("device", "count", "kv_heads", "chosen"),
    [
        ("cpu", 2, 2, ""),
        ("cpu", 3, 1, "llama gpt2"),
        ("cuda", 2, 2, "glm4"),
    ],
    ids=["two-ranks", "three-ranks-repeat-one-kv-head", "cuda-path-on-its-stand-in"],
)
def test_every_family_gives_one_ranks_logits_and_features(
    zoo, tmp_path, monkeypatch, device, count, kv_heads, chosen
):
    models = [each for name, each in variants(7).items() if name.startswith((*chosen.split(" "),))]
    names = [zoo.model(**each, num_key_value_heads=kv_heads) for each in models]
    for ours, (logits, features) in split_and_whole(tmp_path, monkeypatch, count, device, names):
        torch.testing.assert_close(ours[0], logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(ours[1], features.float(), atol=0, rtol=2**-7)


def test_quantised_matrices_are_split_between_their_groups(tmp_path, monkeypatch):
    folders = [str(with_tokenizer(e, tmp_path)) for e in ("awq-experts", "compressed-fp8-block")]
    results = split_and_whole(tmp_path, monkeypatch, 2, "cpu", [MIXED, *folders])
    # With integer weights, a sum's last bit can change how the next input is rounded to 8 bits.
    for share, (ours, (logits, _)) in zip((0.05, 0.05, 1e-4), results, strict=True):
        assert (ours[0] - logits).norm() < share * logits.norm()


@pytest.mark.parametrize(
    ("name", "inputs", "reason"),
    [
        ("gptq-4-act-order", range(32, 64), "act-order"),
        ("awq", range(16, 64), "input 16 lies inside"),
    ],
)
def test_a_quantised_matrix_that_cannot_be_split_says_why(name, inputs, reason):
    weights = Weights(print).add(Repository(str(FILES / name)), Naming())
    stored = Stored("model.layers.0.self_attn.o_proj.weight", (64, 64), cut=Cut(1, (inputs,)))
    with pytest.raises(ValueError, match=f"--tensor-parallel cannot split .*o_proj.*{reason}"):
        weights.read_matrix(stored)


def split_and_whole(tmp_path, monkeypatch, count, device, names):
    code = "import sys; from tests.scale.rank_logits import main; main(*sys.argv[1:])"
    with machines(tmp_path, monkeypatch, count, device, *names, code=code) as ranks:
        assert ranks[0].process.wait() == 0, ranks[0].log.read_text()
    lines = [line for line in ranks[0].log.read_text().splitlines() if line.startswith("[[")]
    for name, line in zip(names, lines, strict=True):
        whole = ModelRunner(ModelSettings(name, dtype=Dtype.FLOAT32))
        yield [*map(torch.tensor, json.loads(line))], logits_and_features(whole)


async def test_two_ranks_give_one_ranks_tokens_under_trees_and_features_and_drain(zoo, tmp_path):
    target, ways = drafts.family(zoo)
    favoured = dict.fromkeys((1, 2, 4), 100)  # so that even a random head has some nodes accepted
    sampling = Sampling(seed=0, logit_bias=favoured)
    requests = [greedy(PROMPT, 80), Request(PROMPT * 4, max_tokens=80, sampling=sampling)]
    expected = [each.tokens for each in Lockstep(target).run(*requests)]
    arguments = ("verifier", "--model", target, "--tensor-parallel", 2, *FREE_PORTS)
    with Service(tmp_path / "log", *arguments) as service:
        ports, ranks = service.ports(), ranks_of(service)
        for each in (each for rank in ranks for each in rank.net_connections()):
            assert each.laddr.ip.endswith("127.0.0.1")
        async with AsyncClient(ports["--port"]) as client:
            for method in ("model", "eagle3"):
                own = drafts.settings_for(
                    target, **ways[method], verifiers=(ports["--draft-port"],)
                )
                async with running_drafter_with(own):
                    salted = [replace(each, cache_salt=method) for each in requests]
                    answers = await asyncio.gather(*map(client.generate, salted))
                assert [each.token_ids for each in answers] == expected
                assert sum(each.usage.accepted_tokens for each in answers) > 10

            tokens = []
            async for chunk in client.stream(requests[0]):
                for rank in () if tokens else ranks:
                    rank.terminate()
                tokens += chunk.token_ids
        assert (tuple(tokens), service.process.wait(60)) == (expected[0], 0)
    wait_until(lambda: all(map(has_ended, ranks)))


def test_each_of_two_ranks_holds_half_of_a_real_model_and_gives_its_tokens(tmp_path):
    name, request = "openai-community/gpt2", greedy("The three primary colours", 32)
    answers, peaks = [], []
    code = f"import os, sys; os.execv({COMMAND!r}, sys.argv)"  # a fork would share its memory
    for count in (1, 2):
        arguments = ("verifier", "--model", name, "--tensor-parallel", count, *FREE_PORTS)
        with Service(tmp_path / "log", *arguments, code=code) as service:
            with Client(service.ports()["--port"]) as client:
                answers.append(client.generate(request).token_ids)
            ranks = ranks_of(service)
            peaks.append([peak_memory(each) for each in ranks])
        wait_until(lambda ranks=ranks: all(map(has_ended, ranks)))
    assert answers[0] == answers[1]
    [[whole], halves], weights = peaks, 4 * 124_439_808
    assert (whole - halves[0]) / weights == pytest.approx(0.5, abs=0.1)
    assert 0 < halves[0] - halves[1] < 100e6  # the servers' libraries, which only rank 0 loads


def test_no_rank_outlives_a_killed_rank_0(zoo, tmp_path):
    arguments = ("verifier", "--model", zoo.target, "--tensor-parallel", 2, *FREE_PORTS)
    with Service(tmp_path / "log", *arguments) as service:
        service.ports()
        ranks = ranks_of(service)
        service.kill()
        wait_until(lambda: all(map(has_ended, ranks)))
    assert "Traceback" not in service.log.read_text()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "goes-silent"])
def test_the_heartbeat_alone_ends_an_idle_rank_0_whose_peer_is_no_child(
    zoo, tmp_path, monkeypatch, fault
):
    code = f"from draftwire.distributed import group; group.SILENCE /= 5; {MAIN}"
    arguments = ("verifier", "--model", zoo.target, "--tensor-parallel", 2, *FREE_PORTS)
    with machines(tmp_path, monkeypatch, 2, *arguments, code=code) as ranks:
        ranks[0].ports()
        ranks[1].process.send_signal(fault)
        assert ranks[0].process.wait(5 if fault == signal.SIGKILL else 60) == 1  # within SILENCE
    assert "rank 0 lost another rank" in ranks[0].log.read_text()


def test_a_machines_ranks_take_gpus_in_turn(monkeypatch):
    def refuse(name):
        raise StartupError(name)

    monkeypatch.setattr("draftwire.backends.cuda.gpu.Gpu", refuse)
    for device, expected in (("cuda", "cuda:1"), ("cuda:4", "cuda:5")):
        with pytest.raises(StartupError, match=expected):
            ModelRunner(ModelSettings("", device=device), rank=Rank(3, 4, 1, 2))


def test_under_torchrun_a_rank_that_dies_in_mid_stream_fails_it_and_the_service(zoo, tmp_path):
    code = "from torch.distributed.run import main; main()"
    meeting = ("--master-addr=127.0.0.1", f"--master-port={free_ports(0)[0]}")
    torchrun = (*meeting, "--nproc-per-node=2", "--no-python", COMMAND)
    arguments = ("verifier", "--model", zoo.target, "--tensor-parallel", 2, *FREE_PORTS)
    with (
        Service(tmp_path / "log", *torchrun, *arguments, code=code) as service,
        Client(service.ports()["--port"]) as client,
    ):
        ranks = {each.environ()["RANK"]: each for each in ranks_of(service)[1:]}
        try:
            answer = client.generate(greedy(PROMPT, 20))
            chunks = client.stream(greedy(PROMPT, 2000))
            next(chunks)
        finally:
            ranks["1"].kill()
        with pytest.raises(RequestError) as failure:
            list(chunks)
        assert (failure.value.code, service.process.wait(60)) == (grpc.StatusCode.UNAVAILABLE, 1)
    assert answer.token_ids == stock_greedy(zoo.target, PROMPT, 20)


def test_a_failure_to_load_is_one_line(zoo, tmp_path):
    options = ("--model", zoo.model(num_key_value_heads=3), "--tensor-parallel", 2, *FREE_PORTS)
    with Service(tmp_path / "log", "verifier", *options) as service:
        assert service.process.wait(120) == 1
    assert "cannot split 6 heads with 3 KV heads" in service.log.read_text().splitlines()[-1]
    assert "Traceback" not in service.log.read_text()
