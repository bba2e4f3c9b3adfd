import asyncio
import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from draftwire import DraftwireError, Message, Profile, Request, Sampling, Usage
from draftwire.settings import ModelSettings
from draftwire_cli.bench.figures import summarise
from draftwire_cli.bench.openai_peer import OpenAiPeer
from draftwire_cli.bench.report import show, tables
from draftwire_cli.bench.running import measure
from draftwire_cli.bench.systems import Answer
from draftwire_cli.bench.traffic import Pace, Traffic
from draftwire_cli.bench.transformers_peer import TransformersPeer
from draftwire_cli.launcher import Services
from draftwire_cli.prompts import Prompt, pick, read_prompts
from draftwire_cli.timing import Stopwatch, Timing
from tests.support.bench import Characters
from tests.support.models import stock_greedy
from tests.support.services import draftwire, running_verifier

LINES = [
    '{"prompt": "café\u2028two"}',
    '{"messages": [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]}',
    '{"category": "Coding ", "turns": ["first", "second"]}',
]


def write(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n" + "\n \n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\r\n" for line in LINES),
        "\r".join(LINES),
    ],
    ids=["clean", "windows", "blank-lines", "joined-files", "carriage-returns"],
)
def test_all_three_forms_are_read_as_people_save_them(tmp_path, text):
    prompts = read_prompts(write(tmp_path, text), raw=False)
    assert [(prompt.content, prompt.group) for prompt in prompts] == [
        ([Message("user", "café\u2028two")], ""),
        ([Message("system", "a"), Message("user", "b")], ""),
        ([Message("user", "first")], "mt_bench"),
    ]


def test_only_spec_benchs_own_categories_are_merged(tmp_path):
    [prompt] = read_prompts(write(tmp_path, '{"prompt": "a", "category": "math"}'), raw=False)
    assert prompt.group == "math"


def test_raw_prompts_stay_text(tmp_path):
    assert read_prompts(write(tmp_path, LINES[2]), raw=True)[0].content == "first"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Name a river.", 'not JSON.*{"prompt"'),
        ("[1]", "expected an object"),
        ('{"turns": []}', "expected an object"),
        ('{"prompt": 5}', "expected an object"),
        ('{"messages": [{"role": "user"}]}', "every message needs"),
        ('{"prompt": "\\ud800"}', "surrogate"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(DraftwireError, match=f"line 3: .*{cause}"):
        read_prompts(write(tmp_path, f"{LINES[0]}\n\n{line}\n"), raw=False)


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("\n", "utf-8", "no prompts"),
        (LINES[0], "utf-16", "line 1: not UTF-8"),
        ('\n{"prompt": "é"}', "cp1252", "line 2: not UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, encoding, cause):
    with pytest.raises(DraftwireError, match=f"prompts.jsonl.*{cause}"):
        read_prompts(write(tmp_path, text, encoding), raw=False)


def test_picks_are_spread_through_each_group():
    prompts = [Prompt("", "a" if line < 10 else "b", line) for line in range(11)]
    assert [prompt.line for prompt in pick(prompts, 2)] == [0, 5, 10]


def test_decoding_is_timed_from_the_first_tokens(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([10, 13, 14, 15]).__next__)
    stopwatch = Stopwatch()
    for tokens in (2, 3, 1):
        stopwatch.arrived(tokens)
    assert stopwatch.timing() == Timing(prefill_seconds=3, decode_seconds=2, decode_tokens=4)


def test_only_the_named_groups_are_picked():
    prompts = [Prompt("", group, line) for line, group in enumerate("abab")]
    assert [prompt.line for prompt in pick(prompts, None, ["B"])] == [1, 3]
    with pytest.raises(DraftwireError, match=r"--group 'c'; there are \['a', 'b'\]"):
        pick(prompts, None, ["c"])


def answer(*arrivals, output=(1,), **options):
    return Answer(output, Stopwatch(0, list(arrivals)), **options)


def test_a_rate_is_the_median_of_rounds_that_are_summed_over_prompts():
    ours = [[[answer((1, 1), (1 + s, 30))] for s in (1, t)] for t in (1, 2, 5)]
    peer = [[[answer((1, 1), (3, 10), output=(token,))] for token in (1, 2)]] * 3
    figures = [summarise("a", ours, ours, ["", ""]), summarise("b", peer, ours, ["", ""])]
    columns = next(tables(figures)).columns
    assert list(zip(*(column.cells for column in columns), strict=True)) == [
        ("a", "20.00", "12.40", "10.00-30.00", "-", "6/6"),
        ("b", "5.00", "3.67", "5.00-5.00", "4.00x slower", "3/6"),
    ]


@pytest.mark.parametrize(
    ("our_seconds", "their_seconds", "expected"),
    [
        ((1, 2, 5), (2, 4, 10), ["a is faster than b, round by round: 2.00x ± 0.00"]),
        ((2, 4), (1, 2), ["b is faster than a, round by round: 2.00x ± 0.00"]),
        ((1, 2), (2, 1), ["a is faster than b, round by round: 1.00x ± 0.69, which may be noise"]),
        ((1,), (2,), []),
    ],
    ids=["shared-drift", "slower", "noise", "one-round"],
)
def test_a_speed_up_is_also_given_round_by_round(capsys, our_seconds, their_seconds, expected):
    ours, theirs = (
        [[[answer((1, 1), (1 + each, 30))]] for each in seconds]
        for seconds in (our_seconds, their_seconds)
    )
    show([summarise("a", ours, ours, [""]), summarise("b", theirs, ours, [""])])
    printed = capsys.readouterr().out
    assert re.findall(".*round by round.*", printed) == expected
    assert f"Fastest, by decode tokens/s: {'b' if our_seconds == (2, 4) else 'a'}" in printed


def test_a_peer_that_gives_no_tokens_has_no_rate(capsys):
    ours, theirs = ([[[answer((1, tokens))] * 2]] * 2 for tokens in (5, 0))
    show([summarise("a", ours, ours, [""]), peer := summarise("b", theirs, ours, [""])])
    assert (peer.overall_rate, peer.overall_rates) == (None, [])
    assert "round by round" not in capsys.readouterr().out


def test_rounds_are_not_paired_with_others_when_some_have_no_rate(capsys):
    whole, short = [[answer((1, 1), (2, 30))]], [[answer((1, 1))]]
    ours, theirs = [short, whole, whole], [whole, whole, short]
    show([summarise("a", ours, ours, [""]), summarise("b", theirs, ours, [""])])
    assert "round by round" not in capsys.readouterr().out


def test_the_figures_of_requests_that_ran_at_once():
    profile = Profile(draft_seconds=1, forward_seconds=4, early_steps=1, accepted_by_depth=(2, 1))
    usage = Usage(steps=3, drafted_steps=2, accepted_tokens=3)
    wave = [
        answer((1, 1), (2, 3), (4, 2), usage=usage, profile=profile),
        answer((3, 1), (4, 1), (5, 1), usage=Usage(steps=3, drafted_steps=2), profile=Profile()),
    ]
    figures = summarise("a", [[wave]], [[wave]], ["x", "y"], Pace(2))
    assert (figures.concurrency, figures.decode_rate, figures.overall_rate) == (2, 4 / 2, 9 / 5)
    assert (figures.first_token_ms, figures.gap_p50_ms) == (2000, 1000)
    assert (figures.gap_p99_ms, figures.first_token_p99_ms) == pytest.approx((1940, 2980))
    assert (figures.token_p50_ms, figures.token_p99_ms) == pytest.approx((800, 996))
    assert figures.acceptance_by_group == {"x": 2.5, "y": 1}
    assert (figures.acceptance_by_position, figures.hit_rate) == ([0.5, 0.25], 0.25)
    assert figures.step_ms == {"draft": 250, "wire": 0, "forward": 1000, "verify": 0}


async def test_bench_runs_every_system_on_the_same_tokens(zoo, tmp_path):
    options = ("--rounds", 2, "--max-tokens", 40, "--transformers", "float32", "--fixed-budget")
    options += ("--model", zoo.target, "--draft-model", zoo.draft, "--max-depth", 3)
    options += ("--concurrency", 1, "--concurrency", 2, "--min-score", 0)
    options += ("--json-file", saved := tmp_path / "a.json", "--chart", drawn := tmp_path / "a.svg")
    path, name = write(tmp_path, "\n".join(LINES)), "<b>[red]&"
    async with running_verifier(zoo.target) as ports:
        options += ("--server", f"{name}=http://{ports['--http-port']}/v1/")
        result = await asyncio.to_thread(draftwire, "bench", path, *options)
    assert result.returncode == 0, result.stderr
    assert re.search(rf"{re.escape(name)} .*x (slower|faster) .* 6/6", result.stdout), result.stdout
    assert re.search(r"memory.*: [\d.]+ GB \(verifier [\d.]+, drafter [\d.]+\)", result.stdout)

    results = json.loads(saved.read_text())["results"]
    batched = ["Draftwire", "Draftwire, plain", name]
    names = [*batched, "transformers float32 plain", "transformers float32 assisted", *batched]
    assert [each["system"] for each in results] == names
    assert [each["same_answers"] for each in results] == [6] * 5 + [8] * 3
    assert results[0]["acceptance_by_group"].keys() == {"", "mt_bench"}
    assert min(results[0]["step_ms"].values()) > 0 == results[1]["step_ms"]["draft"]
    texts = [each.text for each in ElementTree.parse(drawn).getroot()]
    assert [each for each in texts if each in names] == names


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--json-file prompts.jsonl", "would be overwritten"),
        ("--chart nowhere/a.svg", "cannot write"),
        ("--server localhost:1", "--server must be"),
        ("--conversations --raw", "needs the chat template"),
        ("--system-prompt nowhere.txt", "nowhere.txt"),
        ("--in-process --overlap on", "--overlap on needs two processes"),
    ],
)
def test_a_run_whose_end_would_fail_does_not_start(tmp_path, options, cause):
    path = write(tmp_path, LINES[0])
    assert cause in draftwire("bench", path, *options.split(), cwd=tmp_path).stderr
    assert path.read_text() == LINES[0]


def steady(request):
    return answer((1, 1), (2, 1))


CASES = Traffic([Prompt("a", "", 1)], Characters(), Request(""))


@pytest.mark.parametrize("calls", [0, 1, 2], ids=["warm-up", "first-round", "second-round"])
def test_a_peer_that_fails_costs_only_its_own_figures(capsys, calls):
    lives = iter(range(calls))

    def failing(request):
        if next(lives, None) is None:
            raise DraftwireError("out of memory")
        return steady(request)

    *_, figures = measure({"a": steady, "b": failing, "c": steady}, CASES, [], rounds=2)
    assert [(each.system, each.answers) for each in figures] == [("a", 2), ("c", 2)]
    assert capsys.readouterr().err.count("b is left out: out of memory") == 1


def test_each_round_starts_with_another_system_and_gives_its_figures_at_once():
    asked = []
    systems = {name: lambda r, name=name: asked.append(name) or steady(r) for name in "abc"}
    seen = [("".join(asked), each[0].answers) for each in measure(systems, CASES, [], rounds=2)]
    assert seen == [("abcabc", 1), ("abcabcbca", 2)]


def test_a_drafter_that_dies_fails_the_run():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as drafter:
        rounds = measure({"a": steady}, CASES, [Services(processes={"drafter": drafter})], rounds=2)
        next(rounds)
        drafter.kill()
    with pytest.raises(DraftwireError, match="the drafter was ended by signal 9"):
        next(rounds)


def test_a_peers_prompt_cache_is_pointed_out_beside_its_figures(capsys):
    rounds = [[[answer((1, 1), (2, 1), usage=Usage(cached_tokens=5))]]]
    show([summarise("a", rounds, rounds, [""])])
    assert "a has its prompt cache on" in capsys.readouterr().out


def test_transformers_samples_and_claims_no_prefill(zoo):
    peer = TransformersPeer(ModelSettings(zoo.target), ModelSettings(zoo.draft), "float32")
    request = Request((2, 7, 1), max_tokens=8, sampling=Sampling(temperature=0.8, top_k=1))
    for system in peer.systems.values():
        rounds = [[[result := system(request)]]]
        assert result.output == stock_greedy(zoo.target, request.prompt, 8)
        figures = summarise("a", rounds, rounds, [""])
        assert (figures.overall_rate, figures.first_token_ms, figures.prefill_rate) == (None,) * 3


def events(*payloads):
    return "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in payloads) + "data: [DONE]\n\n"


async def ask_a_peer(status, text):
    async def reply(request):
        if request.method == "GET":
            return web.json_response({"data": [{"id": "m"}]})
        return web.Response(status=status, text=text)

    async with RawTestServer(reply) as server:
        url = str(server.make_url("/v1"))
        return await asyncio.to_thread(lambda: OpenAiPeer(url)(Request([1])))


@pytest.mark.parametrize("total", [2, 3, 7])
async def test_a_peers_tokens_are_counted_by_its_usage_however_it_groups_them(total):
    choices = [{"text": "a"}, {"text": ""}, {"text": "b"}, {"text": None, "finish_reason": "stop"}]
    last = {"choices": [], "usage": {"completion_tokens": total}}
    result = await ask_a_peer(200, events(*({"choices": [each]} for each in choices), last))
    assert (result.output, result.watch.timing().decode_tokens) == ("ab", total - 1)


@pytest.mark.parametrize(
    ("status", "text", "cause"),
    [
        (400, "too long", "answered 400: too long"),
        (200, events({"error": "no memory"}), "failed: no memory"),
        (200, events({"choices": [{"text": "a"}]}), "sent no usage"),
        (200, "data: <html>", "does not speak"),
        (200, "data:\n\ndata: []", "does not speak"),
    ],
)
async def test_a_peers_failure_is_named(status, text, cause):
    with pytest.raises(DraftwireError, match=cause):
        await ask_a_peer(status, text)


def test_a_prompt_that_is_too_long_is_named_before_anything_runs(zoo, tmp_path):
    path = write(tmp_path, LINES[0] + "\n" + json.dumps({"prompt": "a" * 3000}))
    result = draftwire("bench", path, "--model", zoo.target)
    assert re.fullmatch(r"draftwire: .*line 2: .*context of 2048 allows 2047\n", result.stderr)
