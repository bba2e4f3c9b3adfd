"""A checkpoint's tokenizer in each of its formats, its end tokens, and what is said of faults."""

import base64
import io
import json
import logging
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, models, pre_tokenizers

from draftwire.errors import StartupError
from draftwire.weights.checkpoint import Checkpoint
from tests.support.models import END, edit_config
from tests.support.processes import FREE_PORTS
from tests.support.services import COMMAND, draftwire

TEXT = "the cat sat on the mat, é🙂 12"
GENERATION, OPTIONS = "generation_config.json", "tokenizer_config.json"


def copy(name, tmp_path):
    return Path(shutil.copytree(name, tmp_path / "model"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_only(name, tmp_path, file, content):
    folder = copy(name, tmp_path)
    for each in folder.glob("tokenizer*"):
        each.unlink()
    (folder / file).write_bytes(content)
    return folder


def sentencepiece():
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


def tekken(filler=0):
    """After three special tokens and two spare ones come the bytes, "at" and "cat"."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"at", b"cat"]
    pieces += [b"\xff" + index.to_bytes(3) for index in range(filler)]
    specials = enumerate(["<unk>", "<s>", "</s>"])
    fields = {
        "config": {"pattern": r"\p{L}+|\P{L}", "default_num_special_tokens": 5},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in specials],
    }
    return json.dumps(fields).encode()


def test_every_end_token_that_a_file_names_counts(zoo, tmp_path):
    folder = copy(zoo.model("gemma3", eos_token_id=[3, 4]), tmp_path)
    edit(folder / "config.json", eos_token_id=5)
    edit(folder / GENERATION, eos_token_id=0)
    edit(folder / OPTIONS, eos_token="<end>")
    assert Checkpoint(str(folder)).eos_tokens == {0, 3, 4, 5, END}


@pytest.mark.parametrize("named", [{}, {"eos_token_id": -1}, {"eos_token_id": []}], ids=str)
def test_a_config_that_names_no_end_token_adds_none(zoo, tmp_path, named):
    folder = copy(zoo.target, tmp_path)
    fields = json.loads((folder / "config.json").read_text())
    del fields["eos_token_id"]  # transformers then says 2, which is "#" to Llama 3
    (folder / "config.json").write_text(json.dumps(fields | named))
    edit(folder / GENERATION, eos_token_id=7)
    assert Checkpoint(str(folder)).eos_tokens == {7}


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("add_bos", [False, True], ids=["alone", "with-options"])
def test_a_sentencepiece_model_gives_its_own_tokens(zoo, tmp_path, family, add_bos):
    folder = with_only(zoo.model(family), tmp_path, "tokenizer.model", sentencepiece())
    if add_bos:
        options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        (folder / OPTIONS).write_text(json.dumps(options))
    model, own = Checkpoint(str(folder)), SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert model.tokenizer.encode(TEXT) == own.encode(TEXT, add_bos=add_bos)
    assert model.tokenizer.decode(own.encode(TEXT)) == TEXT
    assert model.eos_tokens == {own.eos_id()}


def test_a_tekken_file_gives_its_own_tokens_after_a_start_token(zoo, tmp_path):
    model = Checkpoint(str(with_only(zoo.model("mistral"), tmp_path, "tekken.json", tekken())))
    assert model.tokenizer.encode("cat at") == [1, 5 + 257, 5 + ord(" "), 5 + 256]
    assert model.tokenizer.decode(model.tokenizer.encode(TEXT), skip_special_tokens=True) == TEXT
    assert model.eos_tokens == {2}


def test_a_tekken_file_is_not_suspected_of_the_wrong_regex(zoo, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    folder = with_only(zoo.model("mistral"), tmp_path, "tekken.json", tekken(filler=100_000))
    edit_config(transformers_version="4.50.0")(folder)
    Checkpoint(str(folder))
    assert "regex" not in caplog.text


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
DAMAGE = {
    "empty": lambda _: b"",
    "cut-short": lambda content: content[: len(content) // 2],
    "lfs-pointer": lambda _: LFS_POINTER,
    "other-json": lambda _: b'{"added_tokens_decoder": 1}',
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["tokenizer.json", OPTIONS, "tekken.json", "tokenizer.model"])
def test_a_damaged_file_is_named(zoo, tmp_path, file, damage):
    make = {"tekken.json": tekken, "tokenizer.model": sentencepiece}.get(file)
    folder = with_only(zoo.target, tmp_path, file, make()) if make else copy(zoo.target, tmp_path)
    (folder / file).write_bytes(DAMAGE[damage]((folder / file).read_bytes()))
    with pytest.raises(StartupError, match=f"read .*: put a good copy in {folder}$") as refusal:
        Checkpoint(str(folder))
    named = re.search(": (.*) cannot be read", str(refusal.value))[1].split(" or ")
    assert file in named if damage == "other-json" else named == [file]
    assert "tiktoken" not in str(refusal.value)


@pytest.fixture
def wrong_regex(zoo, tmp_path):
    """transformers suspects a large Mistral tokenizer that an old version saved."""
    folder = copy(zoo.model("mistral"), tmp_path)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("t{}".format, range(100_000))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_config(transformers_version="4.50.0")(folder)
    return folder


def test_generate_shows_a_warning_about_wrong_tokens_once(wrong_regex):
    pair = "--model", wrong_regex, "--draft-model", wrong_regex
    result = draftwire("generate", "hi", *pair, "--max-tokens", 1)
    assert result.returncode == 0, result.stderr
    [line] = [line for line in result.stderr.splitlines() if "incorrect tokenization" in line]
    assert line.startswith("draftwire: warning: ")


def test_a_service_logs_a_warning_about_wrong_tokens(wrong_regex):
    command = [COMMAND, "verifier", "--model", wrong_regex, *map(str, FREE_PORTS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            records = map(json.loads, process.stderr)
            first = next(r for r in records if r["level"] != "INFO" or "serving" in r["message"])
        finally:
            process.kill()
    assert first["level"] == "WARNING"
    assert "incorrect tokenization" in first["message"]


def test_the_tokenizers_own_config_can_ask_for_the_right_regex(wrong_regex):
    edit(wrong_regex / OPTIONS, fix_mistral_regex=True)
    split = Checkpoint(str(wrong_regex)).tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert len(split("12")) == 2
