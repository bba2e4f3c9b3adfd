"""A draft with another tokenizer. One that knows the answer must get every token of it across."""

import re
from functools import cache
from itertools import accumulate

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from drafter_svc.methods.translated import TranslatedDrafter
from drafter_svc.translation.dictionary import Dictionary, Vocabulary
from drafter_svc.translation.reading import Reading
from draftwire import Guide, Request, Sampling
from draftwire.errors import StartupError
from draftwire.weights.checkpoint import Checkpoint
from tests.support.drafts import drafter_for, new_folder
from tests.support.llamas import save_tokenizer
from tests.support.lockstep import Lockstep, fixed, greedy
from tests.support.models import END, byte_tokenizer, edit_weights, prefill, stock, stock_greedy

CHAIN = fixed(4, 1)
TEXTS = {
    "prose": "Photosynthesis gave 12345 plants their food, didn't it?\n\nThey think so.",
    "code": "def area(side):\n    if side:\n        return side * side\n    return None\n",
    "split-characters": "Größe: 長城は古い。 Привет 🙂🧬 fin",
}


@cache
def tokenizer(kind):
    if kind != "sentencepiece":
        names = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
        return AutoTokenizer.from_pretrained(names[kind])
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "r"), ("▁", "▁"), ("s", "i"), ("d", "e")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += dict.fromkeys(each for pair in merges for each in (*pair, "".join(pair)))
    vocab = {piece: token for token, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


@cache
def vocabulary(kind):
    return Vocabulary(tokenizer(kind), [tokenizer(kind).eos_token_id])


def guesses_of_an_oracle(draft, target, tokens, *, is_strict=False):
    """It knows the text. If strict, it is lost wherever it would have cut that otherwise."""
    dictionary = Dictionary(draft, target)
    own = draft.split(text := dictionary.text_of(tokens))
    following = dict(zip(accumulate(map(len, map(draft.spell, own)), initial=0), own, strict=False))
    if not is_strict:
        following = {at: draft.split(text[at:])[0] for at in range(len(text))} | following
    reading = Reading(dictionary, committed := [tokens[0]])
    for token in tokens[1:]:
        reading.catch_up()
        read = reading.tokens[reading.tokens[0] == draft.start :]
        while (guess := reading.guess(())).wanted:
            for node in guess.wanted:
                spelled = b"".join(map(draft.spell, (*read, *node)))
                known = following.get(len(spelled)) if text.startswith(spelled) else None
                reading.next_probs[node] = {} if known is None else {known: 1.0}
        yield max(guess.chances, key=guess.chances.get, default=None)
        committed.append(token)


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(
    ("draft", "target"),
    [
        ("gpt2", "smollm2"),
        ("smollm2", "gpt2"),
        ("sentencepiece", "smollm2"),
        ("gpt2", "sentencepiece"),
    ],
)
def test_a_draft_that_knows_the_text_and_its_end_guesses_every_token(
    monkeypatch, draft, target, text
):
    monkeypatch.setattr("drafter_svc.translation.reading.MOST_AHEAD", 20)
    own = vocabulary(target)
    tokens = [*own.split(TEXTS[text].encode()), own.ends[0]]
    assert [*guesses_of_an_oracle(vocabulary(draft), own, tokens)] == tokens[1:]


def test_a_token_of_the_target_may_end_inside_one_of_the_drafts():
    """SmolLM2 has a token for a line's end with its indent, and GPT-2 has one for each space."""
    tokens = [*vocabulary("gpt2").split(TEXTS["code"].encode())]
    guesses = guesses_of_an_oracle(*map(vocabulary, ("smollm2", "gpt2")), tokens, is_strict=True)
    assert [*guesses] == tokens[1:]


def test_special_tokens_cross_by_name_or_by_role_and_else_as_text():
    def read(draft, target, text):
        tokens = tokenizer(target).encode(text, add_special_tokens=False)
        reading = Reading(Dictionary(vocabulary(draft), vocabulary(target)), tokens)
        reading.catch_up()
        return tokenizer(draft).convert_ids_to_tokens(reading.tokens)

    assert read("gpt2", "smollm2", "<|endoftext|>a<|im_end|><repo_name>.")[:4] == [
        "<|endoftext|>",
        "a",
        "<|endoftext|>",
        "<",
    ]
    assert read("sentencepiece", "gpt2", "he the<|endoftext|>i") == ["<s>", "he", "▁the", "</s>"]


def test_a_step_translates_no_more_after_a_long_text(monkeypatch):
    draft, lengths = vocabulary("gpt2"), []
    words = vocabulary("smollm2").split((TEXTS["split-characters"] + "a" * 50).encode()) * 300
    reading = Reading(Dictionary(draft, vocabulary("smollm2")), tokens := [*words[:-200]])
    reading.catch_up()
    split = draft.split
    monkeypatch.setattr(draft, "split", lambda text: lengths.append(len(text)) or split(text))
    for token in words[-200:]:
        tokens.append(token)
        reading.catch_up()
        reading.guess((token,))
    assert len(lengths) == 400
    assert max(lengths) < 30


@pytest.fixture(scope="module")
def twins(zoo):
    """One model of ASCII's printable bytes, and the same with those tokens' ids reversed."""
    target = zoo.model(vocab_size=94, eos_token_id=END)
    model, folder = stock(target), new_folder(target)
    model.save_pretrained(folder)
    tables = {
        name: model.state_dict()[name] for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    edit_weights({name: each.flip(0) for name, each in tables.items()})(folder)
    byte_tokenizer(first=[chr(each) for each in range(126, 32, -1)]).save_pretrained(folder)
    return target, str(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"sampling": Sampling(temperature=0)},
        {"sampling": Sampling(seed=1, temperature=0.5, top_k=9)},
        {"sampling": Sampling(temperature=0, frequency_penalty=0.3)},
        {"sampling": Sampling(temperature=0), "guide": Guide(regex="([a-p]{3}~=)*")},
    ],
    ids=["greedy", "shared-noise", "penalty", "grammar"],
)
def test_the_targets_twin_under_other_ids_is_nearly_always_accepted(twins, options):
    pair, request = Lockstep(twins[0]), Request(range(20), max_tokens=61, **options)
    [plain] = pair.run(request)
    pair.attach(drafter := drafter_for(*twins, CHAIN), max_nodes=CHAIN.nodes)
    [answer] = pair.run(request)
    assert isinstance(drafter, TranslatedDrafter)
    assert drafter.tokenizer_fingerprint == pair.target.checkpoint.tokenizer_fingerprint
    assert answer.tokens == plain.tokens
    assert answer.usage.acceptance_length > 4.5


def test_every_node_of_the_draft_has_the_probabilities_of_a_fresh_prefill(zoo):
    pair, fresh = Lockstep(target := zoo.stranger()), Lockstep(zoo.target).target
    pair.attach(drafter := drafter_for(target, zoo.target))
    pair.submit(greedy((300, 5000, 7), 25))
    depths = set()
    while pair.step():
        for reading in drafter._readings.values():
            for node, probs in reading.next_probs.items():
                expected = prefill(fresh, [*reading.tokens, *node])[0].softmax(0)[[*probs]]
                assert [*probs.values()] == pytest.approx(expected.tolist(), abs=1e-5)
                depths.add(len(node))
    assert depths >= {0, 1, 2, 3}


def test_a_draft_whose_own_tokens_outrun_its_context_declines(zoo):
    target, draft = zoo.stranger(), zoo.model(max_position_embeddings=40)
    pair, prompt = Lockstep(target), tuple(range(300, 312))
    attached = pair.attach(drafter_for(target, draft))
    [answer] = pair.run(greedy(prompt, 24))
    assert answer.tokens == stock_greedy(target, prompt, 24)
    assert 0 < answer.usage.drafted_steps < 10
    assert attached.connection in pair.loop.drafters.connections


def test_a_tokenizer_with_other_added_tokens_needs_no_translation(zoo):
    target = zoo.model(chat=(("added", ("<think>", "</think>")),))
    drafter = drafter_for(target, zoo.model(chat=(("special", ("<pad>",)),)), CHAIN)
    assert not isinstance(drafter, TranslatedDrafter)
    assert drafter.tokenizer_fingerprint == Checkpoint(target).tokenizer_fingerprint
    pair = Lockstep(target)
    pair.attach(drafter, max_nodes=CHAIN.nodes)
    assert pair.run(greedy((1, 257), 41))[0].usage.acceptance_length == 5


def test_a_tokenizer_of_whole_words_is_refused_with_the_cause(zoo):
    stock(zoo.target).save_pretrained(folder := new_folder(zoo.target))
    save_tokenizer(folder, 259)
    with pytest.raises(StartupError, match=f"{re.escape(str(folder))} cannot be translated"):
        drafter_for(zoo.target, str(folder))
