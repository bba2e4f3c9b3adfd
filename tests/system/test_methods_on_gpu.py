"""Every method on the CUDA path, with the target there too."""

import pytest

from draftwire import Request, Sampling
from draftwire.backends.cuda.backend import CudaBackend
from tests.support import drafts
from tests.support.gpu_work import GpuWork
from tests.support.lockstep import Lockstep, fixed, greedy
from tests.support.models import stock_logits

ON_GPU = {"device": "cuda", "dtype": "float32", "max_batch": 2, "max_context": 32}
LIMITS = fixed(2, 2, 4)
# Two tokens are favoured, so that even a random draft has nodes accepted.
BIAS = {1: 100.0, 2: 100.0}


@pytest.fixture(scope="module")
def target(zoo, gpu):
    return Lockstep(drafts.family(zoo)[0], prefill_chunk=16, **ON_GPU).target


@pytest.mark.parametrize("method", drafts.ALONE)
def test_greedy_answers_are_those_of_transformers(zoo, target, method):
    name, ways = drafts.family(zoo)
    pair = Lockstep(target, encoded=False, max_batch=2)
    drafter = drafts.drafter_for(name, **ways[method], limits=LIMITS, model=ON_GPU)
    pair.attach(drafter, max_nodes=LIMITS.nodes)
    prompt, answers = (1, 1, 2, 2, 1, 2, 1, 1), []
    for bias in (BIAS, {}):  # without processors, a draft's candidates come from its graph
        sampling = Sampling(temperature=0, logit_bias=bias)
        request = Request(
            prompt, max_tokens=6, sampling=sampling, ignore_eos=True, cache_salt=method
        )
        answers += pair.run(request)
        tokens = answers[-1].tokens
        logits = stock_logits(name, prompt + tokens[:-1])[len(prompt) - 1 :].clone()
        logits[:, [*bias]] += 100
        assert (logits.amax(1) - logits[range(6), tokens]).max() < 1e-3
    assert answers[0].usage.accepted_tokens
    assert answers[1].usage.drafted_steps or not ways[method].get("draft")


def first_trees(zoo, method, kind, **options):
    """Of three sequences, which is more than a batch. Two of DSpark's blocks fill no bucket."""
    name, ways = drafts.family(zoo, kind)
    drafter = drafts.drafter_for(name, **ways[method], limits=fixed(3, 2, 6), model=options)
    pair, draft, found = Lockstep(name, device="cpu"), drafter.draft, []
    drafter.draft = lambda sequences: found.extend(trees := draft(sequences)) or trees
    pair.attach(drafter, max_nodes=6)
    for length in (2, 3, 4):
        pair.submit(Request(range(length), sampling=Sampling(temperature=0.2, seed=length)))
    while not found:
        pair.step()
    return found


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("dflash2", "glm4_moe"),
        ("dspark", "glm4_moe"),
        ("mtp", "qwen3_5_text"),
        ("mtp", "deepseek_v3"),
    ],
)
def test_a_heads_graphs_give_the_trees_of_a_cpu(zoo, gpu, method, kind):
    pytest.importorskip("draftwire.backends.cpu._cpu_baseline", reason="no CPU kernels are built")
    expected, found = (
        first_trees(zoo, method, kind, **each) for each in ({"device": "cpu"}, ON_GPU)
    )
    assert len(expected) == 3
    assert max(len(path) for each in expected for path in each.token_paths()) == 3
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_paths() == theirs.token_paths()
        assert ours.scores == pytest.approx(theirs.scores, abs=1e-3)


@pytest.mark.host_only
@pytest.mark.parametrize("make", [drafts.dflash2, drafts.dspark])
def test_a_conditioned_level_is_one_replay_and_one_wait(zoo, gpu, monkeypatch, make):
    work, name, options = GpuWork(monkeypatch), drafts.family(zoo)[0], {"dtype": "float16"}
    work.skip_triton()
    monkeypatch.setattr(CudaBackend, "check_kernels", lambda *_: None)  # which would see zeros
    pair, drafter = Lockstep(name), drafts.drafter_for(name, make(name), model=ON_GPU | options)
    pair.attach(drafter)
    ready, levels = set(work.programs), work.each_call(drafter, "candidates")
    pair.run(greedy((1, 2), 6), greedy((2, 1), 6))
    assert {(each["replays"], each["waits"]) for each in levels} == {(1, 1)}
    assert max(each["launches"] for each in levels) < 10
    assert work.programs == ready
