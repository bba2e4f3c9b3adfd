import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from draftwire.backends.cpu.backend import CpuBackend
from draftwire.cache.kv import Attention, KvShape
from draftwire.cache.plan import CachePlan
from draftwire.cache.span import PAGE_SIZE
from draftwire.distributed.rank import Rank
from draftwire.errors import StartupError
from draftwire.models.memory import plan_memory
from draftwire.models.runner import ModelRunner, Runner
from draftwire.sampling.tree import Tree
from draftwire.settings import Dtype, ModelSettings
from draftwire.weights.loader import Weights
from tests.support.models import pools_of, prefill, stock, stock_logits, variants

PROMPT = list(range(40, 77))
TREE = Tree((-1, -1, 1, 1, 3, 4, 0), (5, 6, 7, 8, 9, 10, 11))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = variants(window=len(PROMPT) + 2) | {
    "llama": {},
    "llama-fp16": {"dtype": torch.float16},
    "llama-fp32": {"dtype": torch.float32},
    "llama3-rope": {"rope_parameters": LLAMA3_ROPE},
    "llama-linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "gemma2-uncapped-biases": {
        "family": "gemma2",
        "attention_bias": True,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
    "gemma3-capped-logits": {"family": "gemma3_text", "final_logit_softcapping": 2.0},
    "gemma3-multimodal": {"family": "gemma3", "sliding_window": len(PROMPT) + 2},
    "glm4-one-group-unnormalised": {
        "family": "glm4_moe",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "n_shared_experts": 2,
    },
    "gpt2-unscaled-exact-gelu": {
        "family": "gpt2",
        "scale_attn_weights": False,
        "reorder_and_upcast_attn": True,
        "activation_function": "gelu",
    },
    "qwen3-moe-renormalised-windowed-every-other-layer": {
        "family": "qwen3_moe",
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "use_sliding_window": True,
        "sliding_window": 3,
    },
}


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("model", MODELS)
def test_each_node_gets_transformers_logits_and_the_bits_of_a_chain(zoo, model):
    name = zoo.model(**MODELS[model])
    runner = ModelRunner(ModelSettings(name))
    logits = prefill(runner, PROMPT, list(zip(TREE.parents, TREE.tokens, strict=True)))
    for node, row in enumerate(logits, -1):
        tokens = PROMPT + [TREE.tokens[each] for each in TREE.path_to(node)]
        torch.testing.assert_close(row, stock_logits(name, tokens)[-1], rtol=1e-4, atol=1e-4)
        assert torch.equal(row, prefill(runner, tokens)[0])


def test_a_sharded_checkpoint_loads(zoo, tmp_path):
    shutil.copytree(zoo.target, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    stock(zoo.target).save_pretrained(tmp_path / "m", max_shard_size="100KB")
    assert len(list((tmp_path / "m").glob("*.safetensors"))) > 1
    sharded, whole = (ModelRunner(ModelSettings(str(n))) for n in (tmp_path / "m", zoo.target))
    assert torch.equal(prefill(sharded, PROMPT), prefill(whole, PROMPT))


def test_weights_are_rounded_only_when_asked(zoo):
    fp32, bf16 = zoo.model(dtype=torch.float32), zoo.target
    kept, rounded, stored, widened = (
        prefill(ModelRunner(ModelSettings(name, dtype=dtype)), PROMPT)
        for name, dtype in [
            (fp32, Dtype.AUTO),
            (fp32, Dtype.BFLOAT16),
            (bf16, Dtype.AUTO),
            (bf16, Dtype.FLOAT32),
        ]
    )
    assert torch.equal(rounded, stored)
    assert torch.equal(widened, stored)
    assert not torch.equal(kept, stored)


def plan(available, **options):
    settings = ModelSettings("m", memory_fraction=0.5, max_batch=4, **options)
    cache, each = CachePlan([Attention(1, KvShape(1, 1), 1)]), 10  # bytes a page
    share = partial(cache.share, itemsize=each / 2 / PAGE_SIZE, max_batch=4, prefill_chunk=1)
    sizes, context = plan_memory(
        settings, model_context=160, needed=1000, share=share, available=available
    )
    return sizes.pages, context


def test_the_pool_is_a_share_of_free_memory_and_holds_one_whole_context():
    assert plan(10**6) == (40, 160)  # no more than the batch can use
    assert plan(1400) == (20, 160)
    assert plan(1100) == (5, 80)
    assert plan(1100, max_context=50) == (5, 50)


@pytest.mark.parametrize(
    ("available", "options", "named"),
    [
        (10**6, {"max_context": 161}, "--max-context 161"),
        (1100, {"max_context": 81}, "--memory-fraction.*--max-context"),
        (1010, {}, "--memory-fraction"),
        (999, {}, "--dtype"),
    ],
)
def test_what_cannot_fit_is_refused_by_its_options(available, options, named):
    with pytest.raises(StartupError, match=named):
        plan(available, **options)


def test_ranks_whose_plans_differ_all_take_the_smallest(zoo):
    def all_gather(own):
        return [own, [7, 30, 4, 100] if isinstance(own, list) else own]

    whole = ModelRunner(settings := ModelSettings(zoo.model("qwen3_5_text")))
    group, model = SimpleNamespace(rank=Rank(0, 2, 0, 2), all_gather=all_gather), whole.model
    weights = Weights(lambda _: None).add(whole.checkpoint, model.naming, model.needs)
    runner = Runner(model, lambda: weights, settings, whole.backend, draft=False, group=group)
    assert [each.size for each in pools_of(runner.pool)] == [7, 30, 4]
    assert runner.max_context == 100


def test_an_8_bit_draft_is_budgeted_as_it_is_held(zoo, monkeypatch):
    name, options = zoo.model(intermediate_size=2000), {"max_context": 16, "memory_fraction": 1}
    stored = (Path(name) / "model.safetensors").stat().st_size
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: int(0.6 * stored))
    assert ModelRunner(ModelSettings(name, bits=8, **options), draft=True).max_context == 16
    with pytest.raises(StartupError, match="GB are free"):
        ModelRunner(ModelSettings(name, **options), draft=True)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_loading_never_switches_the_default_dtype_under_other_threads(zoo, monkeypatch, family):
    name, switched = zoo.model(family), []
    monkeypatch.setattr(torch, "set_default_dtype", switched.append)
    assert ModelRunner(ModelSettings(name)).dtype == torch.bfloat16
    assert torch.bfloat16 not in switched
