import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from draftwire import Message, RequestError
from tests.support.models import END, TEMPLATE, byte_tokenizer
from verifier_svc.api.prompts import encode_prompt
from verifier_svc.engine.text import TextStream, piece_of

BYTES = byte_tokenizer()


def sentencepiece_like():
    """Adds a start token, marks spaces, strips the first one, and falls back to bytes."""
    pieces = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template="<s>" + TEMPLATE
    )


PIECES = sentencepiece_like()


def streamed(tokenizer, prompt, tokens):
    stream = TextStream(tokenizer, prompt)
    return [stream.push(token) for token in tokens] + [stream.rest()]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@given(prompt=st.text("a 🙂", min_size=1), answer=st.text("a é中🙂\n"))
def test_pieces_join_to_the_answer_and_hold_only_whole_characters(tokenizer, prompt, answer):
    tokens = tokenizer.encode(answer, add_special_tokens=False)
    *pieces, rest = streamed(tokenizer, tokenizer.encode(prompt), tokens)
    assert ("".join(pieces), rest) == (answer, "")


@given(st.lists(st.integers(0, 258)))
def test_any_tokens_stream_as_they_decode(tokens):
    assert "".join(streamed(BYTES, [END], tokens)) == BYTES.decode(tokens, skip_special_tokens=True)


def test_a_prompt_that_ends_inside_a_character_is_not_repeated():
    *prompt, last = BYTES.encode("abc🙂")
    assert "".join(streamed(BYTES, prompt, [last, *BYTES.encode("d")])) == "\ufffdd"


def test_a_space_after_a_special_token_is_kept():
    assert "".join(streamed(PIECES, [0], [3, 0, 3])) == "a a"


@pytest.mark.parametrize("prompt", [[2, 0], [2, *[0] * 20], [0, 0]], ids=str)
def test_an_answer_joins_a_prompt_that_ends_in_a_special_token(prompt):
    before, whole = (PIECES.decode(e, skip_special_tokens=True) for e in (prompt, [*prompt, 3]))
    assert before + "".join(streamed(PIECES, prompt, [3])) == whole
    assert TextStream(PIECES, prompt, joins=False).push(3) == "a"


def test_a_guided_answer_keeps_its_first_space():
    assert [TextStream(PIECES, [0], verbatim=each).push(3) for each in (False, True)] == ["a", " a"]


def test_a_stray_byte_spoils_no_whole_character_before_it():
    tokens = PIECES.encode("🙂🙂", add_special_tokens=False)[:5]
    assert "".join(streamed(PIECES, [2], tokens)) == "🙂\ufffd"


@pytest.mark.parametrize("token", [END, 258, *BYTES.encode("é\ufffd")])
def test_a_long_run_without_whole_characters_takes_linear_work(token, monkeypatch):
    tokens, decode, lengths = [*BYTES.encode("🙂")[:2], *[token] * 500, 64], BYTES.decode, []
    expected = decode(tokens, skip_special_tokens=True)
    monkeypatch.setattr(
        BYTES, "decode", lambda ids, **kw: lengths.append(len(ids)) or decode(ids, **kw)
    )
    assert "".join(streamed(BYTES, [0], tokens)) == expected
    assert max(lengths) <= 16


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@given(text=st.text("a é中🙂\n\x7f\xad\xa0"))
def test_the_tokens_pieces_join_to_the_texts_bytes(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(piece_of(tokenizer, token) for token in tokens) == text.encode()


def encode(prompt, tokenizer):
    return encode_prompt(prompt, tokenizer, vocab_size=300, max_context=100)


def test_the_start_token_is_added_once():
    assert PIECES.decode(encode("a", PIECES)) == "<s>a"
    assert PIECES.decode(encode([Message("user", "a")], PIECES)) == "<s>[user]a[assistant]"


def test_messages_need_a_chat_template():
    with pytest.raises(RequestError, match="no chat template"):
        encode([Message("user", "a")], byte_tokenizer(template=None))
