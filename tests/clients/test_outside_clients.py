"""Outside clients with real models. `make test-clients` installs them apart, and runs this."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from draftwire import Client, Message, Request, Sampling, Tool
from draftwire_cli.options import DEFAULT_DRAFT_MODEL
from tests.clients import agent_script as script
from tests.support.compose import ROOT
from tests.support.processes import FREE_PORTS, Service

PYTHON = ROOT / ".venv/clients/bin/python"
AGENT_MODEL = "HuggingFaceTB/SmolLM3-3B"
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
}
CALLED = {
    task: [["find_city", "Ingrid"], ["get_temperature", city]]
    for task, city in (("in turn", "Tromsø"), ("at once", "Lima"))
}

pytestmark = [
    pytest.mark.skipif(not PYTHON.exists(), reason="run make test-clients"),
    pytest.mark.timeout(1800),
]


def outside(*arguments, cwd=None):
    command = [PYTHON, "-P", *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | QUIET, cwd=cwd, text=True)


def run_script(name, ports, *arguments):
    printed = outside(script.__file__, name, f"http://{ports['--http-port']}/v1", *arguments)
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def agent_ports(tmp_path_factory):
    """It drafts by lookup, as `serve` does for any model but the default."""
    folder = tmp_path_factory.mktemp("agent")
    (folder / "key").write_text(script.KEY)
    options = ("--model", AGENT_MODEL, "--served-model-name", script.MODEL, *FREE_PORTS)
    with Service(
        folder / "log", "verifier", *options, "--api-key-file", folder / "key"
    ) as verifier:
        ports = verifier.ports()
        with Service(folder / "draft", "drafter", "--verifier", ports["--draft-port"]):
            yield ports


@pytest.mark.parametrize("task", script.TASKS)
@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("client", ["with_openai", "with_agents_sdk", "with_langchain"])
def test_an_agent_calls_two_tools_and_answers(agent_ports, client, mode, task):
    result = run_script(client, agent_ports, mode, task)
    assert result["called"] == CALLED[task]
    assert "17" in result["answer"]


def loop_over_grpc(ports, task, effort, choices):
    """The answers, in as many turns as there are choices of tools."""
    tools = [Tool(name, f.__doc__, script.SCHEMAS[name]) for name, f in script.FUNCTIONS.items()]
    (question, options), answers = script.TASKS[task], []
    messages = [Message("system", script.SYSTEM), Message("user", question)]
    fields = {"tools": tools, "reasoning_effort": effort, "sampling": Sampling(temperature=0)}
    script.called.clear()
    with Client(ports["--port"], api_key=script.KEY) as client:
        for choice in choices:
            request = Request(messages, max_tokens=1500, tool_choice=choice, **fields, **options)
            answers.append(answer := client.generate(request))
            if not answer.tool_calls:
                break
            messages.append(answer.message)
            for call in answer.tool_calls:
                result = script.FUNCTIONS[call.name](**json.loads(call.arguments))
                messages.append(Message("tool", result, tool_call_id=call.id))
    assert (script.called, answer.finish_reason) == (CALLED[task], "stop")
    assert "17" in answer.text
    return answers


@pytest.mark.parametrize("task", script.TASKS)
def test_so_does_one_over_grpc(agent_ports, task):
    answers = loop_over_grpc(agent_ports, task, "none", ["auto"] * 6)
    assert not any(each.reasoning for each in answers)


def test_one_that_reasons_answers_once_its_tools_are_taken_away(agent_ports):
    """While it reasons, SmolLM3 goes on calling for as long as it may."""
    answers = loop_over_grpc(agent_ports, "in turn", "high", ["auto", "auto", "none"])
    assert all(each.reasoning for each in answers)


@pytest.mark.parametrize("mode", ["whole", "stream"])
def test_frameworks_raise_their_own_errors(agent_ports, mode):
    expected = ["ContextOverflowError", "AuthenticationError"]
    expected += ["ContextWindowExceededError", "AuthenticationError"]
    for name, classes in zip(
        expected, run_script("errors", agent_ports, mode)["answer"], strict=True
    ):
        assert name in classes


def evaluate(folder, kind, arguments):
    """The task's scores, and each choice's log-likelihood with whether it is the greedy one."""
    task = Path(__file__).with_name("task")
    options = ["--tasks", "draftwire_questions", "--include_path", task, "--device", "cpu"]
    options += ["--model", kind, "--model_args", arguments, "--log_samples"]
    outside("-m", "lm_eval", *options, "--output_path", folder, cwd=task)
    [results], [samples] = folder.rglob("results_*.json"), folder.rglob("samples_*.jsonl")
    scores = json.loads(results.read_text())["results"]["draftwire_questions"]
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda e: e["doc_id"])
    choices = [(float(value), str(greedy)) for e in rows for value, greedy in e["filtered_resps"]]
    return (scores["acc,none"], scores["acc_norm,none"]), *zip(*choices, strict=True)


def test_the_evaluation_harness_scores_as_it_does_through_transformers(tmp_path):
    expected = evaluate(tmp_path / "hf", "hf", f"pretrained={DEFAULT_DRAFT_MODEL},dtype=float32")
    with Service(tmp_path / "log", "verifier", "--model", DEFAULT_DRAFT_MODEL, *FREE_PORTS) as own:
        url = f"http://{own.ports()['--http-port']}/v1/completions"
        arguments = f"model={DEFAULT_DRAFT_MODEL},base_url={url},tokenizer_backend=remote"
        scores, likelihoods, greedy = evaluate(tmp_path / "ours", "local-completions", arguments)
    largest = max(abs(one - other) for one, other in zip(likelihoods, expected[1], strict=True))
    print(f"scores {scores}, and by transformers {expected[0]}; differences to {largest:.1e}")
    assert (scores, greedy, len(likelihoods)) == (expected[0], expected[2], 64)
    assert largest < 1e-3
