"""The benchmark's conversations, system prompt, caches and arrivals."""

import asyncio
import json
import re
import threading
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from draftwire import DraftwireError, Message, Request
from draftwire.settings import ModelSettings
from draftwire_cli.bench.figures import summarise
from draftwire_cli.bench.report import show
from draftwire_cli.bench.running import measure
from draftwire_cli.bench.systems import Answer
from draftwire_cli.bench.traffic import Codec, Pace, Traffic
from draftwire_cli.prompts import Prompt, read_prompts
from draftwire_cli.timing import Stopwatch
from tests.support.bench import Characters
from tests.support.services import draftwire, running_verifier


def user(text):
    return [Message("user", text)]


CHATS = [Prompt(user("q"), "x", 1, (user("r"), user("s"))), Prompt(user("t"), "y", 2)]


def write(tmp_path, *records):
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def play(prompts=CHATS, pace=None, rounds=1, **options):
    """What systems A and B were asked after their warm-up, and the figures. Each says its name."""
    asked = defaultdict(list)

    def system(name):
        def answer(request):
            asked[name].append((Characters().decode(request.prompt), request.cache_salt))
            return Answer((ord(name),), Stopwatch(0, [(1, 1), (2, 1)]))

        return answer

    traffic = Traffic(prompts, Characters(), Request(""), **options)
    systems = {name: system(name) for name in "AB"}
    *_, figures = measure(systems, traffic, [], rounds=rounds, pace=pace or Pace(1))
    return {name: own[1:] for name, own in asked.items()}, figures


def test_each_form_of_a_line_gives_its_turns(tmp_path):
    roles = "system", "user", "assistant", "user", "assistant"
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    path = write(tmp_path, {"turns": ["a", "b"]}, {"messages": messages}, {"prompt": "c"})
    prompts = read_prompts(path, raw=False, conversations=True)
    assert [(each.content, *each.follow_ups) for each in prompts] == [
        (user("a"), user("b")),
        ([Message("system", "0"), *user("1")], user("3")),
        (user("c"),),
    ]


def test_a_later_turn_that_is_no_text_matters_only_if_it_is_replayed(tmp_path):
    path = write(tmp_path, {"turns": ["a", None]})
    assert read_prompts(path, raw=False)[0].turns == 1
    with pytest.raises(DraftwireError, match=r"line 1: .*must be text"):
        read_prompts(path, raw=False, conversations=True)


@pytest.mark.parametrize("pace", [Pace(1), Pace(2), Pace(rate=1000)], ids=str)
def test_a_conversation_goes_on_from_each_systems_own_answers(pace):
    asked, figures = play(pace=pace)
    for name, own in asked.items():
        assert sorted(text for text, _ in own) == ["q", f"q|{name}|r", f"q|{name}|r|{name}|s", "t"]
    counts = [(each.turn, each.system, each.answers) for each in figures]
    assert counts == [(turn, name, 1 + (turn == 1)) for turn in (1, 2, 3) for name in "AB"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (user("q"), "Rules|q"),
        ([Message("system", "Own"), *user("q")], "Rules\n\nOwn|q"),
        ("q", "Rules\n\nq"),
    ],
    ids=["chat", "own-system-prompt", "raw"],
)
def test_the_system_prompt_goes_before_each_prompt(content, expected):
    asked, _ = play([Prompt(content, "", 1)], system_prompt="Rules")
    assert [text for text, _ in asked["A"]] == [expected]


def test_with_the_cache_on_no_two_rounds_or_systems_share_a_salt_and_no_round_a_start():
    asked, figures = play(rounds=2, system_prompt="Rules", is_cached=True, is_marked=True)
    rounds = [own[start : start + 5] for own in asked.values() for start in (0, 5)]
    assert all(own[0][0].endswith("Rules|Hello.") for own in rounds)
    assert figures[0].answers == 4  # the greeting is not timed
    salts = [{salt for _, salt in own} for own in rounds]
    assert [*map(len, salts), len(set.union(*salts))] == [1, 1, 1, 1, 4]
    starts = [{text.partition("Rules")[0] for text, _ in own} for own in rounds]
    assert starts[0] == starts[2] != starts[1] == starts[3]
    assert [*map(len, starts)] == [1] * 4


def test_with_the_cache_off_no_two_requests_share_a_salt():
    asked, _ = play(rounds=2)
    assert len({salt for own in asked.values() for _, salt in own}) == 16


@pytest.mark.parametrize(("is_cached", "expected"), [(False, "0012"), (True, "012")])
def test_with_the_cache_on_no_prompt_is_repeated_to_fill_a_wave(is_cached, expected):
    prompts = [Prompt(str(index), "", index) for index in range(3)]
    asked, _ = play(prompts, Pace(2), is_cached=is_cached)
    assert "".join(sorted(text for text, _ in asked["A"])) == expected
    with pytest.raises(DraftwireError, match="--concurrency 4 needs 4 prompts"):
        Traffic(prompts, Characters(), Request(""), is_cached=True).check("file", [Pace(4)])


def test_arrivals_are_poisson_and_the_same_for_every_system_of_a_round():
    pace = Pace(rate=4)
    gaps = [later - earlier for earlier, later in pairwise(pace.starts(20_000, 0))]
    assert (np.mean(gaps), np.std(gaps)) == pytest.approx((0.25, 0.25), rel=0.03)
    assert pace.starts(5, 0) == pace.starts(5, 0) != pace.starts(5, 1)


def test_an_arrival_does_not_wait_for_earlier_answers():
    everyone = threading.Barrier(5, timeout=60)

    def system(request):
        if request.max_tokens is None:  # not the warm-up
            everyone.wait()
        return Answer((1,), Stopwatch(0, [(1, 1), (2, 1)]))

    traffic = Traffic([Prompt("a", "", 1)] * 5, Characters(), Request(""))
    [[figures]] = measure({"a": system}, traffic, [], rounds=1, pace=Pace(rate=100))
    assert (figures.answers, figures.in_flight) == (5, 5)


def test_at_a_rate_systems_are_compared_by_the_median_time_for_a_token():
    times = [(0, 1, 2), (1, 3, 5), (4, 5, 10)]  # sent, first token, and ten more
    rounds = [[[Answer((), Stopwatch(a, [(b, 1), (c, 10)])) for a, b, c in times]]]
    figures = summarise("a", rounds, rounds, [""] * 3, Pace(rate=0.3))
    assert (figures.token_p50_ms, figures.compared_rates) == (200, [5])
    assert (figures.first_token_ms, figures.in_flight, figures.concurrency) == (1000, 1.2, None)


def test_a_system_that_is_quick_only_because_it_lets_requests_queue_is_shown_as_such(capsys):
    times = {"batching": [(1, 4), (1, 4), (1, 4)], "serial": [(1, 3), (4, 6), (7, 9)]}
    waves = {
        n: [Answer((), Stopwatch(0, [(a, 1), (b, 10)])) for a, b in e] for n, e in times.items()
    }
    show([summarise(name, [[e]], [[e]], [""], Pace(rate=9)) for name, e in waves.items()])
    assert re.findall("Fastest, .*", capsys.readouterr().out) == [
        "Fastest, by the median answer's tokens/s: serial",
        "Fastest, with the wait for the first token included: batching",
    ]


def test_at_a_rate_the_requests_of_all_turns_count_as_in_flight():
    _, figures = play(pace=Pace(rate=1000))  # whose four answers all take the same two seconds
    assert {each.in_flight for each in figures} == {4}


def test_earlier_answers_that_would_fill_the_context_are_named_as_the_cause(zoo):
    traffic = Traffic(CHATS, Codec(ModelSettings(zoo.target)), Request("", max_tokens=10_000))
    with pytest.raises(DraftwireError, match=r"line 1: .*no room .*beside its earlier answers"):
        traffic.check("file")


async def test_nothing_cached_or_remembered_reaches_another_round_or_system(zoo, tmp_path):
    (rules := tmp_path / "rules.txt").write_bytes(b"\xef\xbb\xbf" + b"Be brief.\r\n" * 30)
    path = write(tmp_path, {"turns": ["Name a river in Africa.", "And one in Asia?"]})
    options = ("--model", zoo.target, "--fixed-budget", "--max-tokens", 40, "--rounds", 2)
    options += ("--conversations", "--system-prompt", rules, "--prefix-cache")
    options += ("--concurrency", 1, "--rate", 50, "--json-file", saved := tmp_path / "a.json")
    async with running_verifier(zoo.target) as ports:
        options += ("--server", f"peer=http://{ports['--http-port']}/v1")
        result = await asyncio.to_thread(draftwire, "bench", path, *options)
    assert result.returncode == 0, result.stderr
    assert "50 requests/s, turn 2" in result.stdout
    assert "prompt cache on" not in result.stdout

    results = json.loads(saved.read_text())["results"]
    assert [(each["rate"], each["turn"]) for each in results[::3]] == [
        (rate, turn) for rate in (None, 50) for turn in (1, 2)
    ]
    assert all(each["same_answers"] == 2 and each["token_p99_ms"] for each in results)
    [cached] = {each["cached_tokens"] / 2 for each in results if each["turn"] == 1}
    assert 300 < cached <= 336  # the system prompt, and never the question
    assert all(each["cached_tokens"] / 2 > cached for each in results if each["turn"] == 2)
    assert all(each["acceptance_length"] < 4 for each in results[::3])
