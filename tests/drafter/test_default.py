"""What `--method auto` chooses, and what it says of the others."""

import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from drafter_svc.methods import default
from drafter_svc.methods.loading import load_best
from drafter_svc.settings import Method, TreeLimits
from draftwire.backends.cuda.gpu import Card
from draftwire.errors import StartupError
from draftwire.settings import ModelSettings
from draftwire_cli.options import DraftingOptions, PairOptions
from tests.formats.files import FILES, MIXED, with_tokenizer
from tests.support import drafts
from tests.support.llamas import LLAMA_8B, llama_config, save_tokenizer
from tests.support.lockstep import Lockstep, greedy
from tests.support.models import edit_config, stock_greedy

GB = 10**9


@pytest.fixture
def large_enough(monkeypatch):
    monkeypatch.setattr(default, "LEAST_BYTES", 1)


def settings_for(name, draft_device=None, limits=None, bits=None, **target):
    drafting = DraftingOptions(limits=limits or TreeLimits(), draft_bits=bits)
    options = {
        "target": ModelSettings(**target),
        "drafting": drafting,
        "draft_device": draft_device,
    }
    return PairOptions(model=str(name), **options).drafter()


def chosen(*arguments, **options):
    return load_best(settings_for(*arguments, **options), lambda _: None)


@pytest.mark.parametrize("kind", ["glm4_moe", "qwen3_5_text"])
def test_a_prediction_layer_comes_first(zoo, large_enough, kind):
    drafter, method, _ = chosen(drafts.family(zoo, kind)[0])
    assert (method, bool(drafter.features)) == (Method.MTP, True)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_without_one_the_target_drafts_for_itself_in_a_third_of_the_memory(
    zoo, large_enough, family
):
    name = zoo.model(family, hidden_size=96, intermediate_size=96, head_dim=16)
    (drafter, method, _), pair = chosen(name), Lockstep(name)
    pair.attach(drafter)
    [answer] = pair.run(greedy((1, 2), 30))
    assert (method, answer.tokens) == (Method.SELF, stock_greedy(name, (1, 2), 30))
    assert answer.usage.accepted_tokens > 5
    assert 0.31 < drafter.model.model.weight_bytes / pair.target.weight_bytes < 0.36


def test_a_layer_that_the_config_only_claims_does_not_end_start_up(zoo, tmp_path):
    folder = shutil.copytree(zoo.model("glm4_moe"), tmp_path / "model")
    edit_config(num_nextn_predict_layers=1)(folder)
    _, method, reason = chosen(folder)
    assert method == Method.SUFFIX
    assert "eh_proj" in reason


def test_a_small_target_is_left_to_lookup_without_torch(zoo):
    code = (
        "import sys; from draftwire_cli.options import *; from drafter_svc.methods import loading;"
        f"settings = replace(DEFAULT_PAIR, model={zoo.target!r}).drafter();"
        "print(*loading.load_best(settings, print)[1:], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == (
        "suffix not mtp, as the checkpoint has no prediction layer;"
        " not self, as a target of under 2 GB is too small to gain by a copy False\n"
    )


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda zoo, folder: with_tokenizer("awq", folder), {}, "quantised already"),
        (lambda *_: MIXED, {}, "quantised already"),
        (lambda zoo, _: zoo.model("mixtral"), {}, "experts"),
        (lambda zoo, _: zoo.target, {"memory_fraction": 0.9}, "--memory-fraction leaves no room"),
        (lambda zoo, _: zoo.target, {"limits": TreeLimits(fixed_budget=True)}, "--fixed-budget"),
        (lambda zoo, _: zoo.target, {"draft_device": "cuda:7"}, "cuda:7"),
        (lambda zoo, folder: folder / "none", {}, "cannot load"),
    ],
    ids=["awq", "gguf", "experts", "fraction", "fixed-budget", "absent-device", "absent-model"],
)
def test_lookup_is_taken_where_a_copy_would_not_do(
    zoo, tmp_path, large_enough, make, options, cause
):
    _, method, reason = chosen(make(zoo, tmp_path), **options)
    assert method == Method.SUFFIX
    assert cause in reason.partition("not self")[2]


def test_a_gguf_file_of_plain_weights_gets_a_copy(large_enough):
    assert chosen(FILES / "llama.gguf")[1] == Method.SELF


def test_a_large_fraction_leaves_the_copys_cache_the_rest(zoo, large_enough):
    chooser = default.Chooser(settings_for(zoo.target, memory_fraction=0.7), print)
    assert chooser.settings_for(Method.SELF).model.memory_fraction == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("free", "card", "options", "cause"),
    [
        (32, None, {}, None),
        (26, None, {}, "too little memory"),
        (16, None, {"follows_target": True}, None),
        (32, None, {"max_context": 32_768}, "too little memory"),
        (48, "gddr", {}, None),
        (24, "gddr", {}, "too little memory"),
        (48, "gddr", {"bits": 8}, "only to 4 bits"),
        (80, "hbm", {}, "so fast"),
        (48, "gddr", {"draft_device": "cpu"}, "on a CPU"),
    ],
    ids=str,
)
def test_a_copy_of_llama_8b_must_leave_room_for_the_targets_cache(
    tmp_path, monkeypatch, free, card, options, cause
):
    llama_config(LLAMA_8B, 131_072).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, 10)
    found = SimpleNamespace(
        total_memory=free * GB, free_memory=lambda: free * GB, has_hbm=card == "hbm"
    )
    monkeypatch.setattr(default, "available_memory", lambda: free * GB)
    monkeypatch.setattr(Card, "named", lambda device: found if card and device != "cpu" else None)
    options = dict(options)
    follows = options.pop("follows_target", False)
    chooser = default.Chooser(
        replace(settings_for(tmp_path, **options), follows_target=follows), print
    )
    if cause:
        with pytest.raises(StartupError, match=cause):
            chooser.settings_for(Method.SELF)
    else:
        assert chooser.settings_for(Method.SELF).method == Method.SELF


def test_without_lookup_the_error_gives_the_objections(zoo):
    with pytest.raises(StartupError, match=r"--no-lookup leaves no way.*too small"):
        load_best(replace(settings_for(zoo.target), with_lookup=False), print)
