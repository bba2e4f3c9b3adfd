"""`generate --prompts`."""

import json
import threading

import pytest

from draftwire import Client, DraftwireError
from draftwire_cli import batch
from draftwire_cli.app import app
from tests.support.models import byte_tokenizer, stock_greedy
from tests.support.processes import FREE_PORTS, Service

TOKENIZER = byte_tokenizer()
LINES = [{"prompt": f"Question {number}, é", "id": number} for number in range(6)]


@pytest.fixture(scope="module")
def address(zoo, tmp_path_factory):
    log = tmp_path_factory.mktemp("batch") / "log"
    with Service(log, "verifier", "--model", zoo.target, *FREE_PORTS) as service:
        yield service.ports()["--port"]


@pytest.fixture
def run(address, tmp_path):
    def generate(*options, lines=LINES):
        (file := tmp_path / "prompts").write_text("".join(f"{json.dumps(e)}\n" for e in lines))
        own = "--prompts", file, "--address", address, "--temperature=0", "--max-tokens=8"
        app(["generate", *map(str, (*own, *options))], standalone_mode=False)

    return generate


def records(text):
    return [*map(json.loads, text.splitlines())]


def interrupt_at_the_first_prompt(monkeypatch, then=lambda: None):
    """Ctrl-C comes once all the other answers are there, so they must have run beside it."""
    others, answer, imap = threading.Event(), batch._answer, batch.ThreadPool.imap_unordered

    def held(client, request_for, prompt):
        return others.wait() if prompt.line == 1 else answer(client, request_for, prompt)

    def interrupted(*arguments):
        answers = imap(*arguments)
        yield from (next(answers) for _ in LINES[1:])
        then()
        others.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(batch, "_answer", held)
    monkeypatch.setattr(batch.ThreadPool, "imap_unordered", interrupted)


def test_answers_come_in_order_and_a_refused_prompt_costs_only_its_own(zoo, run, capsys):
    own = {"messages": [{"role": "system", "content": "T"}, {"role": "user", "content": "a"}]}
    lines = [*LINES, {"prompt": "a" * 3000}, own]
    with pytest.raises(DraftwireError, match="1 of the prompts failed"):
        run("--system=S", lines=lines)
    *answers, refused, last = found = records(capsys.readouterr().out)
    assert [(each["line"], each["input"]) for each in found] == [*enumerate(lines, 1)]
    assert "context of 2048" in refused["error"]
    assert TOKENIZER.decode(last["prompt_token_ids"]) == "[system]T[user]a[assistant]"
    for each in answers:
        prompt = TOKENIZER.encode(f"[system]S[user]{each['input']['prompt']}[assistant]")
        assert tuple(each["token_ids"]) == stock_greedy(zoo.target, tuple(prompt), 8)


def test_an_interruption_prints_the_answers_behind_a_missing_one(run, monkeypatch, capsys):
    interrupt_at_the_first_prompt(monkeypatch)
    run()
    assert [each["line"] for each in records(capsys.readouterr().out)] == [2, 3, 4, 5, 6]


def test_a_killed_batch_resumes_with_only_what_it_lacks(run, monkeypatch, tmp_path):
    output, whole, at_the_kill = tmp_path / "output", tmp_path / "whole", []
    run("--output", whole)
    with monkeypatch.context() as patch:
        interrupt_at_the_first_prompt(patch, lambda: at_the_kill.append(output.read_text()))
        run("--output", output)
    output.write_text(at_the_kill[0][:-20])  # within the last answer

    asked, generate = [], Client.generate
    monkeypatch.setattr(Client, "generate", lambda *e: asked.append(e) or generate(*e))
    run("--output", output)
    run("--output", output)
    assert len(asked) == 2
    texts = [
        [(e["line"], e["text"]) for e in records(each.read_text())] for each in (output, whole)
    ]
    assert texts[0] == texts[1] == sorted(texts[1])


@pytest.mark.parametrize(
    "text",
    ["notes", f"{json.dumps(LINES[0])}\n", '{"line": 1, "input": {"prompt": "Another"}}', "null\n"],
    ids=["no-json", "the-prompts", "other-answers", "null"],
)
def test_a_file_that_holds_anything_else_is_not_overwritten(run, tmp_path, text):
    (output := tmp_path / "output").write_text(text)
    with pytest.raises(DraftwireError, match="line 1: this is no answer to these prompts"):
        run("--output", output)
    assert output.read_text() == text


def test_a_refused_prompt_can_be_mended_and_the_batch_resumed(run, tmp_path):
    with pytest.raises(DraftwireError, match="1 of the prompts failed"):
        run("--output", output := tmp_path / "output", lines=[{"prompt": "a" * 3000}, *LINES[1:]])
    run("--output", output)
    assert [(each["input"], "text" in each) for each in records(output.read_text())] == [
        (each, True) for each in LINES
    ]
