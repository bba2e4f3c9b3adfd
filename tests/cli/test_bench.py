import json
import os
import re

import pytest

from draftwire import DraftwireError, Message, Usage
from draftwire_cli.bench.prompts import Prompt, pick, read_prompts
from draftwire_cli.bench.report import table
from draftwire_cli.bench.systems import Answer
from draftwire_cli.timing import Stopwatch, Timing
from tests.support.services import draftwire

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
    ["\n".join(LINES), "\ufeff" + "\r\n".join(LINES) + "\r\n", "\n" + "\n \n".join(LINES) + "\n\n"],
    ids=["clean", "windows", "blank-lines"],
)
def test_all_three_forms_are_read_as_people_save_them(tmp_path, text):
    prompts = read_prompts(write(tmp_path, text), raw=False)
    assert [(prompt.content, prompt.group) for prompt in prompts] == [
        ([Message("user", "café\u2028two")], ""),
        ([Message("system", "a"), Message("user", "b")], ""),
        ([Message("user", "first")], "mt_bench"),
    ]


def test_raw_prompts_stay_text(tmp_path):
    assert read_prompts(write(tmp_path, LINES[2]), raw=True)[0].content == "first"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not JSON"),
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
    [("\n", "utf-8", "no prompts"), (LINES[0], "utf-16", "not UTF-8")],
)
def test_a_bad_file_is_named(tmp_path, text, encoding, cause):
    with pytest.raises(DraftwireError, match=f"prompts.jsonl .*{cause}"):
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


def test_the_table_gives_the_median_of_rates_summed_over_prompts():
    usage = Usage(prompt_tokens=50, accepted_tokens=3, drafted_steps=2)
    ours = [[Answer((1,), Timing(1, s, 30), usage) for s in (1, t)] for t in (1, 2, 5)]
    peer = [[Answer((token,), Timing(0, 2, 10)) for token in (1, 2)]] * 3
    columns = table({"ours": ours, "peer": peer}).columns
    assert list(zip(*(column.cells for column in columns), strict=True)) == [
        ("ours", "20.00", "10.00-30.00", "-", "50.0", "2.50", "-"),
        ("peer", "5.00", "5.00-5.00", "4.00x", "-", "-", "3/6"),
    ]


def test_bench_runs_every_system_on_the_same_tokens(zoo, tmp_path):
    options = ("--rounds", 2, "--max-tokens", 40, "--transformers", "float32")
    models = ("--model", zoo.target, "--draft-model", zoo.draft)
    path = write(tmp_path, "\n".join(LINES))
    result = draftwire("bench", path, *models, *options, env=os.environ | {"COLUMNS": "120"})
    assert result.returncode == 0, result.stderr
    assert re.search(r"draftwire +[\d.]+ .* [12]\.\d\d +-", result.stdout)
    for system in ("draftwire plain", "float32 plain", "float32 assisted"):
        assert re.search(rf"{system} .*x .* 6/6", result.stdout), result.stdout
    assert re.search(r"memory.*: [\d.]+ GB \(verifier [\d.]+, drafter [\d.]+\)", result.stdout)


def test_a_prompt_that_is_too_long_is_named_before_anything_runs(zoo, tmp_path):
    path = write(tmp_path, LINES[0] + "\n" + json.dumps({"prompt": "a" * 3000}))
    result = draftwire("bench", path, "--model", zoo.target)
    assert re.fullmatch(r"draftwire: .*line 2: .*context of 2048\n", result.stderr)
