"""The installed command, as users run it."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from typer.main import get_command

from draftwire import Chunk, Client, Guide, Message, Request, Sampling, Usage
from draftwire.settings import ModelSettings
from draftwire_cli import vllm
from draftwire_cli.app import app
from draftwire_cli.options import DEFAULT_DRAFT_MODEL, DraftingOptions, PairOptions
from draftwire_cli.terminal import printable
from tests.support import drafts
from tests.support.compose import wait_until
from tests.support.lockstep import greedy
from tests.support.models import byte_tokenizer, stock_greedy
from tests.support.processes import FREE_PORTS
from tests.support.services import COMMAND, draftwire

TOKENIZER = byte_tokenizer()
GREEDY = ("--temperature", 0, "--max-tokens", 80)


@contextmanager
def started(*arguments, until, stream="stderr"):
    """Gives the process, its children, and the match of `until` in its output."""
    command, pipe = [COMMAND, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as process:
        try:
            seen = b""
            while not (found := re.search(until, seen.decode(errors="replace"))):
                more = getattr(process, stream).read1()
                assert more, seen
                seen += more
            yield process, psutil.Process(process.pid).children(recursive=True), found
        finally:
            process.terminate()


def assert_gone(children, timeout):
    def alive():
        _, left = psutil.wait_procs(children, timeout=timeout)
        return [child for child in left if child.status() != psutil.STATUS_ZOMBIE]

    assert len(children) == 2
    assert not alive()


def assert_one_line(result, cause):
    errors = [
        line for line in result.stderr.splitlines() if not re.match("verifier |drafter ", line)
    ]
    assert result.returncode in (1, 2)
    assert len(errors) == 1, result.stderr
    assert re.match(f"draftwire: .*{cause}", errors[0])
    assert not result.stdout


@pytest.fixture(scope="module")
def models(zoo):
    return "--model", zoo.target, "--draft-model", zoo.draft, "--fixed-budget", "--max-depth", 3


@pytest.fixture(scope="module")
def address(models):
    arguments = ("serve", *models, *FREE_PORTS, "--min-score", 0)
    with started(*arguments, until=r"ready on (\S+) ") as (process, children, found):
        yield found[1]
        process.terminate()
        assert process.wait() == 0
        assert_gone(children, timeout=0)


def test_generate_starts_both_services_and_prints_one_json_object(zoo, models, tmp_path):
    result = draftwire("generate", "hi", *models, *GREEDY, "--json", cwd=tmp_path)
    answer, prompt = json.loads(result.stdout), TOKENIZER.encode("[user]hi[assistant]")
    assert list(answer) == ["text", "token_ids", "prompt_token_ids", "finish_reason", "usage"]
    assert answer["prompt_token_ids"] == prompt
    assert tuple(answer["token_ids"]) == stock_greedy(zoo.target, tuple(prompt), 80)
    assert answer["finish_reason"] == "length"
    assert f"drafter {zoo.draft}: loading weights" in result.stderr
    assert re.search(r"80 tokens, .* tokens/s, acceptance length \d\.\d\d\n$", result.stderr)


def test_generates_options_make_up_its_request(tmp_path, monkeypatch):
    asked, schema = [], tmp_path / "schema.json"
    schema.write_bytes('\ufeff{"const":\r\n"é"}\r\n'.encode())
    last = Chunk(text="", token_ids=(0,), finish_reason="stop", usage=Usage())
    monkeypatch.setattr(Client, "stream", lambda _, request: asked.append(request) or [last])
    options = "--stop a --stop b --min-tokens 2 --ignore-eos --repetition-penalty 1.5"
    options += " --presence-penalty -1 --frequency-penalty 2 --raw --address 127.0.0.1:0"
    files = "--json-schema", str(schema), "--prediction", str(schema), "--reasoning-effort", "low"
    app(["generate", "hi", *options.split(), *files], standalone_mode=False)
    sampling = Sampling(repetition_penalty=1.5, presence_penalty=-1, frequency_penalty=2)
    ends = {"stop": ["a", "b"], "min_tokens": 2, "ignore_eos": True, "reasoning_effort": "low"}
    guide = Guide(json_schema=(text := '{"const":\n"é"}\n'))
    assert asked == [Request("hi", sampling=sampling, guide=guide, prediction=text, **ends)]


def test_a_first_download_shows_its_progress(tmp_path):
    arguments = ("generate", "hi", "--model", DEFAULT_DRAFT_MODEL, "--max-tokens", 1)
    result = draftwire(*arguments, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert f"verifier {DEFAULT_DRAFT_MODEL}: downloading" in result.stderr


def test_a_hub_that_never_answers_gives_one_line():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        hub |= {"HF_HUB_ETAG_TIMEOUT": "1", "NO_PROXY": "127.0.0.1"}
        result = draftwire("generate", "hi", "--model", "no/such", env=os.environ | hub)
    assert_one_line(result, "no/such: no such folder, and the hub did not give it .*timed out")


def test_model_options_beside_an_address_are_said_to_be_ignored(address):
    for options, said in (((), False), (("--model", "other"), True)):
        result = draftwire("generate", "hi", "--address", address, *GREEDY, *options)
        assert ("ignored" in result.stderr) == said


def test_an_answer_that_cannot_be_written_gives_one_line(address):
    result = draftwire(
        "generate",
        "hi",
        "--address",
        address,
        *GREEDY,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert re.fullmatch("draftwire: .*can't encode.*\n", result.stderr)


def test_in_process_gives_the_same_answer_from_one_child(models, address):
    arguments = ("serve", *models, *FREE_PORTS, "--in-process")
    with started(*arguments, until=r"ready on (\S+) ") as (_, children, found):
        one, two = (
            json.loads(draftwire("generate", "hi", "--address", each, *GREEDY, "--json").stdout)
            for each in (found[1], address)
        )
    assert len(children) == 1
    assert one["token_ids"] == two["token_ids"]
    assert one["usage"]["accepted_tokens"] > 10


def test_the_version_is_printed():
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", draftwire("--version").stdout)


def test_generate_streams_raw_text_and_colours_the_drafted_part(zoo, address):
    command = [COMMAND, "generate", "hi", "--raw", "--address", address, *map(str, GREEDY)]
    plain, coloured = (subprocess.check_output(command + f).decode() for f in ([], ["--color"]))
    tokens = stock_greedy(zoo.target, tuple(TOKENIZER.encode("hi")), 80)
    assert plain == TOKENIZER.decode(tokens, skip_special_tokens=True) + "\n"
    assert coloured != plain == re.sub("\x1b\\[(32|0)m", "", coloured)


def test_options_come_from_the_environment_too(address):
    variables = {"DRAFTWIRE_ADDRESS": address, "DRAFTWIRE_MAX_TOKENS": "3", "DRAFTWIRE_JSON": "1"}
    result = draftwire("generate", "hi", env=os.environ | variables)
    assert len(json.loads(result.stdout)["token_ids"]) == 3


def test_the_two_services_run_as_commands_of_their_own(zoo):
    verifier = ("verifier", "--model", zoo.target, *FREE_PORTS)
    log = r'(?s)KV capacity of \d+ tokens.*clients on (\S+) and drafters on (\S+)"'
    with started(*verifier, until=log) as (first, _, ports):
        drafter = ("drafter", "--draft-model", zoo.draft, "--verifier", ports[2], "--fixed-budget")
        with started(*drafter, "--max-nodes", 1, until="drafting for") as (second, _, _):
            result = draftwire("generate", "hi", "--address", ports[1], *GREEDY, "--json")
    usage = json.loads(result.stdout)["usage"]
    assert usage["draft_tokens"] == usage["drafted_steps"] > 0
    assert (first.returncode, second.returncode) == (0, 0)


@pytest.mark.parametrize(
    ("stream", "until"),
    [("stderr", "drafter .*: starting"), ("stdout", ".")],
    ids=["load", "answer"],
)
def test_ctrl_c_leaves_no_process_and_no_traceback(models, stream, until):
    with started("generate", "hi", *models, until=until, stream=stream) as (process, children, _):
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130
        assert_gone(children, timeout=0)
        assert b"Traceback" not in process.stderr.read()


def test_the_services_stop_even_if_their_launcher_is_killed(models):
    with started("generate", "hi", *models, until="drafter .*: starting") as (process, children, _):
        process.kill()
        assert_gone(children, timeout=10)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate hi --temperature -1", "temperature must be"),
        ("generate hi --top-p many", "--top-p"),
        ("generate hi --max-tokens 0", "max_tokens must be"),
        ("generate hi --seed -1", "seed must be"),
        ("generate hi --regex a --choice b", "exactly one of"),
        ("generate hi --json-schema missing.json", "missing.json"),
        ("generate hi --max-depth 0", "--max-depth must be at least 1"),
        ("generate hi --no-such-option", "--no-such-option"),
        ("generate", "there is no prompt"),
        ("generate hi --raw --system a", "--system needs the chat template"),
        ("generate hi --prompts a", "not both"),
        ("generate hi --output a", "--output is for"),
        ("serve one --model another", "two models are named"),
        ("serve -tp 2 --in-process", "--in-process has one"),
        ("serve --max_model_len=1", "--max-context must be at least 2"),
        ("serve --tensor-parallel-size 0", "--tensor-parallel must be at least 1"),
        ("serve --gpu-memory-utilization=0.9", "vLLM's: use --memory-fraction"),
        ("serve --max-children 33", "--max-children must be at most 32"),
        ("verifier --device tpu", "--device tpu"),
        ("generate hi --device cuda", "--device cuda (needs a CUDA build|does not exist)"),
        ("verifier --memory-fraction 2", "--memory-fraction"),
        ("verifier --max-samples 0", "--max-samples must be at least 1"),
        ("verifier --port 9 --draft-port 9", "must differ"),
        ("drafter --verifier nowhere", "--verifier must be HOST:PORT"),
        ("drafter --method magic", "--method"),
        ("bench missing.jsonl", "cannot read missing.jsonl"),
        ("generate hi --model ./no/such/model", "cannot load ./no/such/model: no such folder"),
    ],
)
def test_a_bad_option_gives_one_line(arguments, cause):
    assert_one_line(draftwire(*arguments.split(), input=""), cause)


@pytest.mark.parametrize("command", ["verifier", "serve", "verifier --host localhost"])
def test_a_busy_port_gives_one_line(zoo, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = draftwire(
            *command.split(),
            "--model",
            zoo.target,
            "--port",
            port,
            "--draft-port",
            0,
            "--http-port",
            0,
        )
    assert_one_line(result, f"{port}: --port is in use")


def test_an_address_with_no_verifier_gives_one_line():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert_one_line(draftwire("generate", "hi", "--address", address), f"verifier at {address}")


def test_a_refused_prompt_gives_one_line(address):
    assert_one_line(draftwire("generate", "a" * 3000, "--address", address), "context of 2048")


def test_a_mismatched_tokenizer_that_cannot_be_translated_gives_one_line(zoo):
    models = ("--model", zoo.target, "--draft-model", drafts.pard(zoo.model(reverse=True)))
    assert_one_line(draftwire("generate", "hi", *models), "tokenizer differs")


def test_only_the_default_target_gets_the_default_draft():
    groups = {"target": ModelSettings(revision="abc"), "drafting": DraftingOptions()}
    draft = PairOptions(**groups).drafter().model
    assert (draft.name, draft.revision) == (DEFAULT_DRAFT_MODEL, None)
    assert PairOptions(draft_device="cuda:1", **groups).drafter().model.device == "cuda:1"
    assert PairOptions(model="another/model", **groups).drafter().method == "auto"


@pytest.mark.parametrize("way", [(), ("--in-process",)], ids=["two-services", "in-process"])
def test_start_up_says_which_method_it_chose_and_why(zoo, way):
    target = drafts.family(zoo)[0]
    result = draftwire("generate", "hi", "--model", target, "--max-tokens", 30, *way)
    assert result.returncode == 0, result.stderr
    assert "drafting with --method mtp: the checkpoint has a prediction layer\n" in result.stderr


def test_control_characters_are_spelled_out_for_a_terminal():
    assert printable("a\x1b[2J\r\x9b\n\t[red]é") == "a\\x1b[2J\\r\\x9b\n\t[red]é"
    assert printable("a\u202eb\u2066 שלום") == "a\\u202eb\\u2066 שלום"


def test_an_output_that_is_closed_or_full_gives_one_line(address):
    for redirection, cause in ((">&-", "standard output is closed"), (">/dev/full", "No space")):
        command = f"{COMMAND} generate hi --max-tokens 3 --address {address} {redirection}"
        assert_one_line(subprocess.run(command, shell=True, capture_output=True, text=True), cause)


def test_h_shows_every_option_in_a_section():
    text = draftwire("serve", "-h").stdout
    sections = dict(re.findall(r"^(\w[\w ]+):\n((?: .*\n)+)", text, re.M))
    assert sections["Options"].split()[:2] == ["-h,", "--help"]
    assert "--max-context" in sections["The model"]
    assert "--api-key" in sections["TLS and secrets"]
    for option in get_command(app).commands["serve"].params[1:]:
        assert re.search(rf"^  (-\w+, )?{option.opts[0]}\s", text, re.M)


def test_vllms_names_and_advice_lead_to_options_that_exist():
    ours = {
        name
        for e in get_command(app).commands["serve"].params
        for name in e.opts + e.secondary_opts
    }
    assert {f"--{each}" for each in vllm.SAME.values()} <= ours
    assert {*re.findall(r"--[\w-]+", " ".join(vllm.ADVICE.values()))} <= ours
    assert ours.isdisjoint(vllm.ADVICE)


def test_a_piped_prompt_and_a_system_prompt_reach_the_template(address):
    options = "--address", address, "--system", "Be brief.", "--max-tokens", 1, "--json"
    result = draftwire("generate", *options, input="\ufeffa\r\né\r\n")
    prompt = TOKENIZER.decode(json.loads(result.stdout)["prompt_token_ids"])
    assert prompt == "[system]Be brief.[user]a\né[assistant]"


def test_chat_sends_its_history_until_that_is_cleared(address):
    def answer(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [Message(*each) for each in zip(roles, ("S", *texts), strict=False)]
        return client.generate(greedy(messages, 9)).text

    command = [
        COMMAND,
        "chat",
        "--address",
        address,
        "--system=S",
        "--temperature=0",
        "--max-tokens=9",
    ]
    said = subprocess.check_output(command, input=b"one\n\ntwo\n/clear\ntwo").decode()
    with Client(address) as client:
        answers = [first := answer("one"), answer("one", first, "two"), answer("two")]
    assert len({*answers}) == 3
    assert said == "".join(f"{each}\n" for each in answers)


def test_in_a_terminal_ctrl_c_stops_only_an_answer_or_a_line_and_ctrl_d_leaves(address):
    ours, theirs = pty.openpty()
    command = [COMMAND, "chat", "--address", address, "--max-tokens", "2000", "--temperature=0"]

    def read_until(pattern):
        seen = b""
        while not re.search(pattern, seen, re.S):
            seen += os.read(ours, 1 << 16)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        read_until(b"Ctrl-D.*> ")
        os.write(ours, b"hi\n")
        read_until(b"hi.{20}")
        process.send_signal(signal.SIGINT)
        read_until(b"stopped.*> ")
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.send_signal(signal.SIGINT)
        read_until(b"> ")
        os.write(ours, b"\x04")
        assert process.wait() == 0
    os.close(ours)
