"""Bias, penalties, min_tokens, grammars and logprobs on trees, against a token-by-token oracle."""

from dataclasses import replace

import grpc
import pytest
import regex
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from draftwire import Guide, Request, RequestError, Sampling
from draftwire.sampling.grammar.compiler import GrammarCompiler
from draftwire.sampling.grammar.state import GrammarState
from draftwire.sampling.processors import LogitsProcessor
from draftwire.sampling.rules import Rules
from tests.support.lockstep import (
    GREEDY,
    Lockstep,
    ScriptedDrafter,
    UnrulyDrafter,
    fixed,
    greedy,
    model_drafter,
)
from tests.support.models import END, byte_tokenizer, stock_logits

BYTES, PROMPT = byte_tokenizer(), (3, 1, 4, 1, 5)
FEW = dict.fromkeys((1, 2, 3, 9), 12.0)  # so that tokens repeat inside every tree


def request(max_tokens=30, guide=None, min_tokens=0, **sampling):
    options = {"guide": guide and Guide(regex=guide), "min_tokens": min_tokens, "logprobs": 3}
    return Request(PROMPT, max_tokens=max_tokens, sampling=replace(GREEDY, **sampling), **options)


CASES = {
    "bias": request(logit_bias=FEW | {9: -100}),
    "repetition": request(logit_bias=FEW, repetition_penalty=3),
    "repetition-below-one": request(repetition_penalty=0.3),
    "presence": request(logit_bias=FEW, presence_penalty=2),
    "frequency": request(logit_bias=FEW, frequency_penalty=1.5),
    "negative-penalties": request(presence_penalty=-2, frequency_penalty=-1),
    "min-tokens": request(logit_bias={END: 100}, min_tokens=13),
    "grammar": request(guide=r"(\([a-f]{1,3},[0-9]\)){3}"),
    "grammar-that-may-end-early": request(guide="[a-z]+", logit_bias={END: 100}, min_tokens=7),
    "grammar-outranks-min-tokens": request(guide="[a-z]{9}", min_tokens=20),
    "all": request(
        guide=r'["#$*]{20,}',
        logit_bias=FEW | {END: 5},
        repetition_penalty=1.3,
        presence_penalty=0.5,
        frequency_penalty=1,
        min_tokens=24,
    ),
}


@pytest.fixture(scope="module")
def target(zoo):
    return zoo.model(eos_token_id=END)


def oracle(name, asked):
    """The greedy answer, and the model's own log probabilities at each of its tokens."""
    answer, rows, sampling = [], [], asked.sampling
    while len(answer) < asked.max_tokens and END not in answer:
        logits = stock_logits(name, [*PROMPT, *answer])[-1].clone()
        rows.append(logits.log_softmax(0))
        for token, bias in sampling.logit_bias.items():
            logits[token] += bias
        penalise = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        logits = penalise(torch.tensor([[*PROMPT, *answer]]), logits[None])[0]
        for token in set(answer):
            logits[token] -= sampling.presence_penalty
            logits[token] -= sampling.frequency_penalty * answer.count(token)
        going_on, may_end = [t for t in range(len(logits)) if t != END], True
        if asked.guide:
            text, pattern = BYTES.decode(answer), regex.compile(asked.guide.regex)
            fits = [pattern.fullmatch(text + BYTES.decode([t]), partial=True) for t in range(END)]
            going_on, may_end = [t for t in range(END) if fits[t]], pattern.fullmatch(text)
        may_end = may_end and (len(answer) >= asked.min_tokens or not going_on)
        answer.append(max(going_on + [END] * bool(may_end), key=logits.tolist().__getitem__))
    return tuple(answer), rows


@pytest.mark.parametrize("case", CASES)
def test_each_node_is_shaped_by_its_own_path(target, case):
    answer, rows = oracle(target, CASES[case])
    pair = Lockstep(target)
    [plain] = pair.run(CASES[case])
    assert plain.tokens == answer != pair.run(greedy(PROMPT, 30))[0].tokens
    for token, row, (logprob, top) in zip(answer, rows, plain.scores, strict=True):
        best = row.topk(3)
        assert [each for each, _ in top] == best.indices.tolist()
        expected = [row[token].item(), *best.values.tolist()]
        assert [logprob, *(value for _, value in top)] == pytest.approx(expected, abs=1e-4)
    for nodes in (4, 10):
        pair = Lockstep(pair.target)
        pair.attach(UnrulyDrafter(PROMPT + answer + (70,) * 9), max_nodes=nodes)
        [drafted] = pair.run(CASES[case])
        assert drafted.output == plain.output
        assert drafted.usage.accepted_tokens >= len(answer) // 2


@pytest.mark.parametrize("case", CASES)
def test_the_drafter_follows_the_same_rules(target, case):
    pair, chain = Lockstep(target), fixed(4, 1)
    pair.attach(model_drafter(target, chain), max_nodes=chain.nodes)
    sampled = replace(CASES[case].sampling, temperature=1, seed=1)
    results = [pair.submit(CASES[case]), pair.submit(replace(CASES[case], sampling=sampled), 3)]
    pair.run()
    for result in results:
        assert [step.accepted for step in result.steps[1:-1]] == [4] * (len(result.steps) - 2)
        assert len(result.steps) > 2


def test_a_drafter_that_joins_in_the_middle_takes_up_the_grammar_there(target):
    pair = Lockstep(target)
    result = pair.submit(request(guide="[a-c]{9}-[x-z]{9}-[0-9]{9}"))
    for _ in range(12):
        pair.step()
    pair.attach(model_drafter(target))
    pair.run()
    assert regex.fullmatch("[a-c]{9}-[x-z]{9}-[0-9]{9}", result.text)
    assert all(step.accepted for step in result.steps[13:-1])


@pytest.mark.parametrize(("target_size", "draft_size"), [(259, 400), (400, 259)])
def test_rules_hold_across_tables_of_different_sizes(zoo, target_size, draft_size):
    pair = Lockstep(zoo.model(vocab_size=target_size, eos_token_id=END))
    pair.attach(model_drafter(zoo.model(vocab_size=draft_size)))
    last = target_size - 1
    asked = request(guide="[a-z]{20}", logit_bias={last: 100}, repetition_penalty=1.2)
    [result] = pair.run(replace(asked, prompt=[last], stop_token_ids=[last]))
    assert regex.fullmatch("[a-z]{20}", result.text)
    assert result.tokens[-1] == last
    assert result.usage.drafted_steps > 5


def test_a_dead_end_fails_that_request_alone_after_the_same_tokens(zoo):
    pair = Lockstep(zoo.model(vocab_size=70, eos_token_id=0))  # it has no token for z
    pair.attach(ScriptedDrafter([0, *BYTES.encode("abcde"), 1, 1]))
    stuck, other = pair.run(greedy([0], 9, guide=Guide(regex="abcdez")), greedy([0], 1))
    assert stuck.tokens == tuple(BYTES.encode("abcde"))
    assert stuck.steps[-1].code == grpc.StatusCode.INVALID_ARGUMENT
    assert "allows no token" in str(stuck.steps[-1])
    assert len(other.tokens) == 1


def test_a_guide_needs_an_end_token(zoo, target):
    with pytest.raises(RequestError, match="this model has none"):
        Lockstep(zoo.target).submit(request(guide="a"))
    with pytest.raises(RequestError, match="ignore_eos is set"):
        Lockstep(target).submit(replace(request(guide="a"), ignore_eos=True))


def test_an_unseeded_request_is_shaped_too(target):
    pair = Lockstep(target)
    pair.attach(model_drafter(target))
    results = pair.run(*[Request(PROMPT, sampling=Sampling(), guide=Guide(regex="[ab]{9}"))] * 8)
    assert all(regex.fullmatch("[ab]{9}", each.text) for each in results)
    assert len({each.text for each in results}) > 1


class CountedReads(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += len(part := super().__getitem__(index))
        return part


def test_penalties_read_each_token_once_and_give_each_distinct_one_once():
    tokens, sampling = CountedReads([1, 2]), Sampling(repetition_penalty=2, frequency_penalty=1)
    processor = LogitsProcessor(Rules(sampling=sampling), tokens, 2)
    for step in range(3000):
        tokens.append(2 + step % 3)
        row = processor.for_row((4, 9, 9), 16)
    assert tokens.reads == 3002 + 3000
    assert sorted(row.repetition.tokens) == [1, 2, 3, 4, 9]
    assert dict(zip(*row.penalty, strict=True)) == {2: -1000, 3: -1000, 4: -1001, 9: -2}


def test_a_grammar_is_copied_for_each_branch_and_never_for_a_committed_token(monkeypatch):
    grammar = GrammarCompiler(byte_tokenizer()).compile(Guide(regex="(ab|cd)+")).result()
    (a, b, c, d), tokens, copies = byte_tokenizer().encode("abcd"), [0], []
    processor, after = LogitsProcessor(Rules(), tokens, 1, grammar), GrammarState.after
    monkeypatch.setattr(GrammarState, "after", lambda *args: copies.append(args[1]) or after(*args))
    for token in [a, b] * 20:
        assert processor.for_row((), 256).allowed[token]
        tokens.append(token)
    paths = (a,), (a, b), (a, b, c), (a, a), (c,), (c, d)
    allowed = [{*processor.for_row(path, 256).allowed.nonzero()[0]} for path in paths]
    assert allowed == [{b}, {a, c}, {d}, set(), {d}, {a, c}]
    assert copies == [(a,), (a, a), (c,)]
