"""What is public, as subjects with facts. Run as a module, it prints this checkout's snapshot.

A later release may add subjects and facts. A fact that starts with "!" is a demand on the user,
such as a required parameter, so a released subject may lose one but not gain one.
"""

import inspect
import json
import os
import re
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args
from unittest.mock import patch

import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

import draftwire
from draftwire import Client, Request, Sampling
from draftwire_cli.app import app
from tests.support import services
from tests.support.collector import collecting
from tests.support.compose import ROOT, free_ports, wait_until
from tests.support.models import Zoo
from tests.support.processes import FREE_PORTS, SMALL_TREES, Service
from tests.support.telemetry import roots

HERE = Path(__file__).parent
SPECIAL = {"__init__", "__add__", "__enter__", "__exit__", "__aenter__", "__aexit__"}
ENUMERATED = {"code", "phase", "reason", "state"}  # labels whose values queries name
KEYED_BY_DATA = r"acceptance_by_group|logprobs\.top_logprobs"  # their keys are not fields
# The paths in a Kubernetes manifest whose values a user's own files refer to.
NAMING = r"(ports|env|items|\w+Ref|\w+Generator)\.(name|key|\w*[pP]ort|literals)$|secretName"
# An unknown field is refused, so an answer shows that each of these is still taken.
BODY = json.loads("""{
    "max_tokens": 4, "min_tokens": 1, "n": 1, "stop": "z", "stop_token_ids": [256], "seed": 1,
    "temperature": 1, "top_p": 0.9, "top_k": 9, "min_p": 0.01, "logit_bias": {"1": 1},
    "presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "user": "a",
    "ignore_eos": true, "response_format": {"type": "text"}, "cache_salt": "a"
}""")
CHAT = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 1}
JSON = {"content-type": "application/json"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def breaks(released, today):
    """One line for each thing that a user of the release would miss."""
    found = [f"{subject} is gone" for subject in released.keys() - today.keys()]
    for subject in released.keys() & today.keys():
        old, new = released[subject], today[subject]
        kept = new | {fact.partition("=")[0] for fact in new}  # a parameter may gain a default
        found += [f"{subject} lost {fact}" for fact in old - kept if fact[0] != "!"]
        found += [f"{subject} now demands {fact[1:]}" for fact in new - old if fact[0] == "!"]
    return sorted(found)


def gathered(pairs):
    surface = defaultdict(set)
    for subject, facts in pairs:
        surface[subject].update(facts)
    return dict(surface)


def released(part):
    lines = (line.partition(":") for line in (HERE / "surface.txt").read_text().splitlines())
    pairs = ((subject, filter(None, facts.strip().split("; "))) for subject, _, facts in lines)
    return gathered(pair for pair in pairs if pair[0].split()[0] == part)


def commands(app=app):
    group = get_command(app)
    for name, command in {"draftwire": group, **group.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        keys = {each: f"argument {at}" for at, each in enumerate(arguments)}
        keys |= {each: each.opts[0] for each in command.params if each not in arguments}
        yield f"command {name}", [f"!{key}" for each, key in keys.items() if each.required]
        prefix = command.context_settings.get("auto_envvar_prefix")
        for each, key in keys.items():
            facts = list(_option(each, prefix))
            for spelling in [key] if each in arguments else each.opts:
                yield f"command {name} {spelling}", facts


def _option(option, prefix):
    yield from option.secondary_opts
    named = option.envvar or []
    yield from [named] if isinstance(named, str) else named
    if prefix and option.param_type_name == "option" and option.allow_from_autoenv:
        yield f"{prefix}_{option.name.upper()}"
    if choices := option.type_descriptor.choices:
        yield from (f"choice={each}" for each in choices)
    else:
        kind = option.type_descriptor.annotation
        yield (get_args(kind) or [kind])[0].__name__
    if not option.required:
        yield f"default={option.default}"
    if option.multiple:
        yield "repeatable"
    bounds = {"min": option.min, "max": option.max}
    yield from (f"!{name}={bound}" for name, bound in bounds.items() if bound is not None)


def python(package=draftwire):
    for name in package.__all__:
        public = getattr(package, name)
        if not inspect.isclass(public):
            is_function = inspect.isfunction(public)
            yield f"python {name}", _signature(public) if is_function else get_args(public)
            continue
        bases = public.__mro__[1:-1]
        known = [b for b in bases if b.__name__ in package.__all__ or b.__module__ == "builtins"]
        yield f"python {name}", [f"is {base.__name__}" for base in known]
        members = {
            key for cls in public.__mro__ if cls.__module__ != "builtins" for key in vars(cls)
        }
        for key in members | set(getattr(public, "__dataclass_fields__", ())):
            if key in SPECIAL or not key.startswith("_"):
                if inspect.isroutine(member := getattr(public, key, None)):
                    yield f"python {name}.{key}", _signature(member)
                else:
                    yield f"python {name}", [f".{key}"]


def _signature(function):
    yield "async def" if inspect.iscoroutinefunction(function) else "def"
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield each.kind.description
        elif each.name != "self":
            is_required = each.default is each.empty
            yield from (
                [each.name, f"!{each.name}"] if is_required else [f"{each.name}={each.default!r}"]
            )
            if each.kind != each.KEYWORD_ONLY:
                yield f"{each.name} at {at}"
            if each.kind == each.POSITIONAL_ONLY:
                yield f"!{each.name} by position"


def deployment():
    for file in ("compose.yaml", "compose.gpu.yaml"):
        compose = yaml.safe_load((ROOT / file).read_text())
        yield f"deployment {file}", [f"volume {name}" for name in compose.get("volumes", ())]
        for name, service in compose["services"].items():
            variables = re.findall(r"\$\{(\w+)", json.dumps(service))
            yield f"deployment {file} {name}", [*variables, *service.get("ports", ())]
    for file in (ROOT / "deploy/kubernetes").glob("*.yaml"):
        for manifest in filter(lambda each: "kind" in each, yaml.safe_load_all(file.read_text())):
            name = manifest.get("metadata", {}).get("name", "draftwire")
            names = [
                f"{found[0]}={str(value).partition('=')[0]}"
                for path, value in _leaves(manifest)
                if (found := re.search(NAMING, path))
            ]
            yield f"deployment {manifest['kind']} {name}", names


def _leaves(value, path=""):
    """The dotted path and the value of everything in a JSON value. Lists add nothing to a path."""
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _leaves(each, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for each in value:
            yield from _leaves(each, path)
    else:
        yield path, value


def _fields(value):
    return [re.sub(rf"(?s)({KEYED_BY_DATA})\..*", r"\1", path) for path, _ in _leaves(value)]


def _output(*arguments):
    result = services.draftwire(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def bench(zoo, folder):
    """It reads a prompt file in each form that the release took."""
    groups = ("--group", "qa", "--group", "", "--group", "mt_bench")
    pair = ("--model", zoo.target, "--draft-model", zoo.draft, "--in-process", *SMALL_TREES)
    file = folder / "bench.json"
    _output("bench", HERE / "stored.jsonl", *groups, *pair, "--rounds", 1, "--json-file", file)
    run = json.loads(file.read_text())
    yield "bench file", [f"format={run['format']}", f"prompts.lines={run['prompts']['lines']}"]
    for path in _fields(run):
        section, _, field = path.partition(".")
        yield (f"bench {section}", [field]) if field else ("bench file", [path])


def service(zoo, folder):
    """What a verifier and its drafter show of drafted, plain and refused requests."""
    with collecting() as collector:
        exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint, "NO_PROXY": "127.0.0.1"}
        with patch.dict(os.environ, exporting, OTEL_BSP_SCHEDULE_DELAY="50"):
            yield from _running(zoo, folder)
        spans = roots(collector.traces.requests)
    for span in spans:
        spans += span.children
        yield (
            f"service span {span.service} {span.name.replace(zoo.target, 'MODEL')}",
            span.attributes,
        )
    for role in ("verifier", "drafter"):
        for line in re.findall(r"^\{.*", (folder / role).read_text(), re.M):
            record = json.loads(line)
            kind = "request ended" if record["message"] == "request ended" else "any"
            yield f"service log {record['service']} {kind}", record


def _running(zoo, folder):
    options = ("--model", zoo.target, *FREE_PORTS, "--overlap", "on", "--draft-timeout", 60)
    with Service(folder / "verifier", "verifier", *options) as verifier:
        ports, own = verifier.ports(), free_ports("http")["http"]
        options = ("--draft-model", zoo.draft, "--verifier", ports["--draft-port"], *SMALL_TREES)
        with (
            Service(folder / "drafter", "drafter", *options, "--http-port", own) as drafter,
            Client(ports["--port"]) as client,
        ):
            drafted(client, drafter, Request("a", max_tokens=100, sampling=Sampling(seed=1)))
            client.generate(Request("a", max_tokens=4, plain=True))
            yield from _openai(ports["--http-port"], zoo.target)
            printed = _output(
                "generate", "a", "--address", ports["--port"], "--json", "--max-tokens", 4
            )
            yield "service generate --json", _fields(json.loads(printed))
            yield from _monitoring("verifier", ports["--http-port"])
            yield from _monitoring("drafter", f"127.0.0.1:{own}")
            for each in (drafter, verifier):  # they flush their spans
                each.process.terminate()
                each.process.wait(60)


def drafted(client, drafter, request):
    """Repeats the request until the drafter has had tokens accepted, and gives that answer."""

    def attempt():
        assert drafter.process.poll() is None, drafter.log.read_text()
        answer = client.generate(request)
        return answer.usage.drafted_steps > 10 and answer.usage.accepted_tokens and answer

    return wait_until(attempt)


def _http(address, method, route, body=None):
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, route, body and json.dumps(body), JSON)
        return (reply := connection.getresponse()), reply.read().decode()


def _openai(address, model):
    calls = {
        "GET /v1/models": None,
        "GET /v1/models/MODEL": None,
        "POST /v1/completions": BODY | {"prompt": "a", "model": model, "logprobs": 1},
        "POST /v1/completions streamed": BODY | STREAM | {"prompt": [1, 2]},
        "POST /v1/completions refused": {"prompt": [999]},
        "POST /v1/chat/completions": BODY | CHAT,
        "POST /v1/chat/completions streamed": CHAT
        | STREAM
        | {"max_completion_tokens": 4, "seed": 1},
    }
    for name, body in calls.items():
        method, route, *_ = name.split()
        reply, text = _http(address, method, route.replace("MODEL", model), body)
        objects = [*map(json.loads, re.findall(r"^(?:data: )?(\{.*)", text, re.M))]
        header = ["x-request-id"] if reply.getheader("x-request-id") else []
        yield f"service {name}", [str(reply.status), *header, *_fields(objects)]


def _monitoring(role, address):
    for route in ("/health", "/metrics"):
        reply, text = _http(address, "GET", route)
        yield f"service {role} GET {route}", [str(reply.status)]
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name != "target_info" else ():  # the SDK's own
            labels = [f"{k}={v}" if k in ENUMERATED else k for k, v in sample.labels.items()]
            yield f"service {role} metric {family.name}", [family.type, *labels]


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with TemporaryDirectory() as name:
        running = Zoo(Path(name)), Path(name)
        parts = [*commands(), *python(), *deployment(), *bench(*running), *service(*running)]
    for subject, facts in sorted(gathered(parts).items()):
        print(f"{subject}: {'; '.join(sorted(facts))}".strip())


if __name__ == "__main__":
    main()
