"""Which method a checkpoint gets, and which checkpoints are refused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from drafter_svc.settings import Method
from draftwire import Request
from draftwire.errors import StartupError
from draftwire.settings import Dtype
from draftwire.weights.loader import Weights
from draftwire.weights.repository import Repository
from tests.formats.files import FILES, HEADS
from tests.support import drafts
from tests.support.drafts import drafter_for
from tests.support.lockstep import PROCESSED, Lockstep, record_logits
from tests.support.models import edit_config, edit_weights, stock

AUX_IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def target(zoo):
    return zoo.model(num_hidden_layers=8)


@pytest.mark.parametrize("method", ["eagle3", "mtp", "pard", "dflash", "dflash2", "dspark"])
def test_the_method_is_detected_and_may_be_named_but_not_contradicted(zoo, method):
    target, ways = drafts.family(zoo)
    for asked in (None, Method(method)):
        drafter = drafter_for(target, **ways[method], method=asked)
        assert type(drafter).__name__ == f"{method.capitalize()}Drafter"
    other = Method.DFLASH if method == "eagle3" else Method.EAGLE3
    with pytest.raises(StartupError, match=f"a draft for --method {method}, not {other}"):
        drafter_for(target, **ways[method], method=other)


@pytest.mark.parametrize(
    ("options", "given", "aux_layers"),
    [
        ({}, (), (2, 4, 5)),
        ({AUX_IDS: [1, 3, 4]}, (), (1, 3, 4)),
        ({"flat": True, AUX_IDS: [1, 3, 4]}, (), (2, 4, 5)),
        ({"flat": True, "eagle_config": {AUX_IDS: [3, 6, 8]}}, (), (3, 6, 8)),
        ({"flat": True, AUX_IDS: [1, 3, 4]}, (1, 3, 4), (1, 3, 4)),
    ],
    ids=["default", "speculators", "flat-from-one", "flat-nested", "overridden"],
)
def test_eagle3s_layer_numbers_are_read_as_their_layout_means_them(
    target, options, given, aux_layers
):
    drafter = drafter_for(target, drafts.eagle3(target, **options), feature_layers=given)
    assert drafter.features.layers == aux_layers


@pytest.mark.parametrize("method", HEADS)
def test_a_head_that_llama_cpp_converted_gives_the_logits_of_its_source(target, method):
    levels = []
    for head in (HEADS[method](target), str(FILES / f"{method}.gguf")):
        pair, drafter = Lockstep(target), drafter_for(target, head, model={"dtype": Dtype.BFLOAT16})
        levels.append(record_logits(drafter))
        pair.attach(drafter)
        pair.run(Request(range(20), max_tokens=4, sampling=PROCESSED))
    assert levels[0]
    for (_, source), (_, converted) in zip(*levels, strict=True):
        torch.testing.assert_close(converted, source, rtol=0, atol=0.01)


def test_dflash_spreads_its_taps_if_it_names_none(target):
    folder = drafts.dflash(target, flat=True, dflash_config={"mask_token_id": 0})
    assert drafter_for(target, folder).features.layers == (2, 6)


def layers(**changes):
    return edit_config(transformer_layer_config=drafts.LAYERS | {"model_type": "llama"} | changes)


VERIFIER = {"verifier": {"architectures": ["Qwen3ForCausalLM"]}}
DAMAGE = {
    "tensor layers.0.self_attn.g_proj.weight has no place": (
        drafts.dflash,
        edit_weights({"layers.0.self_attn.g_proj.weight": torch.ones(1)}),
    ),
    "tensor extra has no place": (drafts.eagle3, edit_weights({"extra": torch.ones(1)})),
    "lacks the tensor d2t": (drafts.eagle3, edit_weights({"d2t": None})),
    "d2t does not give": (drafts.eagle3, edit_weights({"d2t": drafts.DRAFT_IDS})),
    "agree with its t2d": (drafts.eagle3, edit_weights({"t2d": torch.ones(259, dtype=torch.bool)})),
    "norm.weight is stored as I8": (
        drafts.eagle3,
        edit_weights({"norm.weight": torch.ones(54, dtype=torch.int8)}),
    ),
    r"fc.weight is \[54, 162\]": (drafts.eagle3, edit_config(**{AUX_IDS: [1, 2]})),
    "another target: its hidden size is 60": (drafts.eagle3, layers(hidden_size=60)),
    "another target: its vocabulary size is 300": (drafts.eagle3, layers(vocab_size=300)),
    "another target: its layer count is 36": (drafts.dflash, edit_config(num_target_layers=36)),
    "another target: its architecture is Qwen3": (
        drafts.eagle3,
        edit_config(speculators_config=VERIFIER),
    ),
    r"states after \[1, 2, 9\] layers": (drafts.eagle3, edit_config(**{AUX_IDS: [1, 2, 9]})),
    "layers are of type gemma2": (drafts.eagle3, layers(model_type="gemma2")),
    "speculators_model_type is medusa": (
        drafts.dflash,
        edit_config(speculators_model_type="medusa"),
    ),
    "lacks the tensor markov_head": (drafts.dflash, edit_config(speculators_model_type="dspark")),
    "markov_head_type is lstm": (drafts.dspark, edit_config(markov_head_type="lstm")),
    "markov_rank is '11', not a whole number": (drafts.dspark, edit_config(markov_rank="11")),
    "conv_group_size, 4, does not divide": (drafts.dflash2, edit_config(conv_group_size=4)),
    "selector_top_k is 260, not .* from 1 to 259": (
        drafts.dflash2,
        edit_config(selector_top_k=260),
    ),
    "needs a mask_token_id": (drafts.dflash, edit_config(mask_token_id=None)),
    "pard_token is 259": (drafts.pard, edit_config(pard_token=259)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_draft_that_does_not_fit_is_refused_in_one_line(target, cause):
    make, damage = DAMAGE[cause]
    damage(Path(folder := make(target)))
    with pytest.raises(StartupError, match=f"^cannot load {folder}: [^\n]*{cause}[^\n]*$"):
        drafter_for(target, folder)


def test_mtp_needs_a_checkpoint_that_holds_its_layer(zoo):
    with pytest.raises(StartupError, match="no prediction layer: --method model"):
        drafter_for(zoo.target, zoo.model("glm4_moe"))
    with pytest.raises(StartupError, match="no prediction layer for --method mtp"):
        drafter_for(zoo.target, zoo.target, method=Method.MTP)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": Method.MTP}, "mtp needs --model"),
        ({"method": Method.PARD}, "pard needs --draft-model"),
        ({"method": Method.SUFFIX, "draft": "a"}, "takes no --draft-model"),
        ({"method": Method.NGRAM, "with_lookup": False}, "--no-lookup needs"),
        ({"method": Method.SUFFIX, "feature_layers": (1,)}, "not for --method suffix"),
    ],
    ids=str,
)
def test_options_that_cannot_be_combined_are_named(options, cause):
    with pytest.raises(StartupError, match=cause):
        drafter_for("target", **options)


def test_what_trainers_write_whatever_the_target_is_not_held_against_a_head(zoo, target):
    qwen = zoo.model("qwen3", num_hidden_layers=8)
    folder = drafts.eagle3(qwen, layers={"max_position_embeddings": 64})
    edit_config(speculators_config={"verifier": {"architectures": ["LlamaForCausalLM"]}})(
        Path(folder)
    )
    assert drafter_for(qwen, folder).max_context == 2048
    layers(num_hidden_layers=2)(Path(folder := drafts.dflash(target)))
    assert len(drafter_for(target, folder).network.attention) == 2


def first_logits(target, folder):
    pair = Lockstep(target)
    pair.attach(drafter := drafter_for(target, folder))
    levels = record_logits(drafter)
    pair.run(Request(range(40, 60), max_tokens=8, sampling=PROCESSED))
    return torch.cat([logits for _, logits in levels])


NO_OUTPUT_BIAS = {"layers.0.self_attn.o_proj.bias": torch.zeros(54)}
MISLEADING = {
    "qwen3-with-no-head-norms": ({}, layers(model_type="qwen3")),
    "the-targets-depth": ({}, layers(num_hidden_layers=8, layer_types=["full_attention"] * 8)),
    "qwen2-with-its-three-biases": (
        {"attention_bias": True},
        lambda folder: (
            layers(model_type="qwen2")(folder),
            edit_weights(dict.fromkeys(NO_OUTPUT_BIAS))(folder),
        ),
    ),
}


@pytest.mark.parametrize("case", MISLEADING)
def test_an_eagle3_heads_tensors_decide_over_its_config(target, monkeypatch, case):
    options, mislead = MISLEADING[case]
    honest, misleading = (drafts.eagle3(target, layers=options) for _ in range(2))
    if options:
        edit_weights(NO_OUTPUT_BIAS)(Path(honest))
    mislead(Path(misleading))
    assert torch.equal(*(first_logits(target, each) for each in (honest, misleading)))


@pytest.mark.parametrize("reduced", [False, True])
def test_an_eagle3_head_with_no_lm_head_borrows_the_targets(target, monkeypatch, reduced):
    table = stock(target).lm_head.weight.detach()
    own, borrowing = (drafts.eagle3(target, reduced=reduced) for _ in range(2))
    edit_weights({"lm_head.weight": table[drafts.DRAFT_IDS] if reduced else table})(Path(own))
    edit_weights({"lm_head.weight": None})(Path(borrowing))
    assert torch.equal(*(first_logits(target, each) for each in (own, borrowing)))


def test_dspark_without_a_markov_head_is_dflash(target):
    heads = drafts.dspark(target, rank=0), drafts.dflash(target, sample_from_anchor=True)
    assert torch.equal(*(first_logits(target, each) for each in heads))


def test_a_head_may_keep_the_config_of_a_multimodal_target(zoo):
    qwen, rope = zoo.model("qwen3"), {"rope_theta": 50.0}
    copied = {"rope_parameters": rope | {"type": "mrope", "mrope_section": [2, 2, 1]}}
    deepspec = drafts.dspark(qwen, flat=True, layers=copied)
    edit_config(model_type="qwen3_5_text", partial_rotary_factor=0.4)(Path(deepspec))
    by_type = {"sliding_attention": rope, "full_attention": {"rope_theta": 9.0}}
    whole = {"verifier": {"architectures": ["Qwen3ForConditionalGeneration"]}}
    other = drafts.dspark(qwen, layers={"rope_parameters": by_type}, speculators_config=whole)
    expected = first_logits(qwen, drafts.dspark(qwen, layers=rope))
    assert all(torch.equal(first_logits(qwen, each), expected) for each in (deepspec, other))


def test_z_labs_scales_apply_to_the_tables_that_a_head_borrows(target):
    scales = {"input_embedding_scale": 2, "output_multiplier": 4, "final_logit_softcapping": 3}
    scaling, scaled = drafts.dflash(target, flat=True, **scales), drafts.dflash(target, flat=True)
    table = stock(target).model.embed_tokens.weight.detach()
    edit_weights({"embed_tokens.weight": 2 * table})(Path(scaled))
    ours, plain = (first_logits(target, each)[0] for each in (scaling, scaled))
    torch.testing.assert_close(ours, 3 * (4 * plain / 3).tanh())


def test_a_flat_eagle3_head_that_copies_its_targets_config_is_recognised(target):
    folder = drafts.eagle3(target, flat=True, reduced=False)
    config = drafts.LAYERS | {"model_type": "llama", "num_hidden_layers": 8}
    (Path(folder) / "config.json").write_text(json.dumps(config))
    assert len(drafter_for(target, folder).network.attention) == 1


def test_no_code_of_a_checkpoint_is_run(target, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    code = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    folder = Path(drafts.dflash(target, flat=True, auto_map=code))
    (folder / "code.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    drafter_for(target, str(folder))
    folder = drafts.eagle3(target, flat=True)
    torch.save({"fc.weight": Trap()}, Path(folder) / "pytorch_model.bin")
    with pytest.raises(StartupError, match="holds more than weights"):
        drafter_for(target, folder)
    assert not (tmp_path / "ran").exists()


def test_only_the_targets_tensors_that_a_head_needs_are_fetched_and_read(zoo, monkeypatch):
    target, ways = drafts.family(zoo)
    fetch, take, fetched, taken = Repository._fetch, Weights.read_matrix, set(), set()
    monkeypatch.setattr(
        Repository, "_fetch", lambda s, f, *a, **o: fetched.add(f) or fetch(s, f, *a, **o)
    )
    monkeypatch.setattr(
        Weights, "read_matrix", lambda s, e, **o: taken.add(e.name) or take(s, e, **o)
    )
    drafter_for(target, **ways["eagle3"])
    assert {name for name in fetched if name.startswith("model-")} == {"model-1.safetensors"}
    assert {name for name in taken if name.startswith("model.")} == {"model.embed_tokens.weight"}


def test_lookup_does_without_torch():
    code = (
        "import sys; from draftwire_cli.options import *; from drafter_svc import server;"
        "from drafter_svc.methods import loading;"
        "loading.load_drafter(DraftingOptions().settings(ModelSettings(''), None));"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
