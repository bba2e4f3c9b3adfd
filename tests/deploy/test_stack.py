"""Runs compose.yaml's verifier and three drafters, with an OTLP receiver and a real Prometheus."""

import json
import math
import re
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml

from draftwire import Client
from tests.support.collector import collecting
from tests.support.compose import (
    ROOT,
    Container,
    free_ports,
    needs,
    process,
    services_of,
    wait_until,
)
from tests.support.lockstep import greedy
from tests.support.models import stock_greedy
from tests.support.telemetry import roots

pytestmark = needs("docker-compose")

PROMPT = tuple(range(40))
PROMETHEUS = ROOT / "deploy/prometheus"


@pytest.fixture(scope="module")
def stack(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    services = services_of(DRAFTWIRE_MODEL=zoo.target, DRAFTWIRE_DRAFT_MODEL=zoo.draft)
    # Tiny models are too quick for drafting to pay, so the planner would stop it.
    services["drafter"]["environment"]["DRAFTWIRE_FIXED_BUDGET"] = "true"
    with ExitStack() as running:
        collector = running.enter_context(collecting())
        ports = free_ports(50051, 50052, 8000, 9090, *range(3))
        ports[4317] = int(collector.endpoint.rpartition(":")[2])
        verifier = Container(services["verifier"], ports, folder / "verifier.log")
        drafters = [
            Container(services["drafter"], ports | {8001: ports[n]}, folder / f"drafter{n}.log")
            for n in range(3)
        ]
        assert not verifier.is_healthy()
        for container in (verifier, *drafters):
            running.enter_context(container.running())
        for container in (verifier, *drafters):
            wait_until(container.is_healthy)
        wait_until(lambda: verifier.log.read_text().count(" attached") == 3)
        client = running.enter_context(Client(f"127.0.0.1:{ports[50051]}"))
        yield SimpleNamespace(**locals())


def test_an_answer_is_exact_and_its_trace_spans_both_services(zoo, stack):
    answer = stack.client.generate(greedy(PROMPT, 100))
    assert answer.token_ids == stock_greedy(zoo.target, PROMPT, 100)
    assert answer.usage.drafted_steps

    def logged():
        lines = map(json.loads, stack.verifier.log.read_text().splitlines())
        return [line for line in lines if line.get("completion_tokens") == 100]

    def drafted_and_connected():
        spans = [each for each in roots(stack.collector.traces.requests) if each.trace == trace]
        steps = spans[0].named("step") if len(spans) == 1 else []
        return (
            sum(len(step.named("draft")) for step in steps) >= answer.usage.drafted_steps and steps
        )

    trace = wait_until(logged)[0]["trace_id"]
    steps = wait_until(drafted_and_connected)
    services = {child.service for step in steps for child in step.children}
    assert services == {"draftwire-verifier", "draftwire-drafter"}
    assert min(step.covered() for step in steps) >= 0.9


@needs("prometheus")
def test_prometheus_scrapes_every_service_and_every_query_has_data(stack):
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(PROMETHEUS / each) for each in config["rule_files"]]
    verifier, drafter = config["scrape_configs"]
    [static], [dns] = verifier["static_configs"], drafter.pop("dns_sd_configs")
    [(host, port)] = (each.split(":") for each in static["targets"])
    assert [host, *dns["names"]] == ["verifier", "drafter"]
    static["targets"] = [f"127.0.0.1:{stack.ports[int(port)]}"]
    targets = [f"127.0.0.1:{each.ports[dns['port']]}" for each in stack.drafters]
    drafter["static_configs"] = [{"targets": targets}]
    (stack.folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def values(query):
        connection = HTTPConnection("127.0.0.1", stack.ports[9090])
        with suppress(ConnectionError):
            connection.request("GET", f"/api/v1/query?{urlencode({'query': query})}")
            if (response := connection.getresponse()).status != 503:  # still starting
                return [float(each["value"][1]) for each in json.load(response)["data"]["result"]]
        return []

    def all_have_data():
        stack.client.generate(greedy(PROMPT, 60))
        queries[:] = [each for each in queries if not any(map(math.isfinite, values(each)))]
        print(queries)
        return not queries

    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/draftwire.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [each.replace("$__rate_interval", "20s") for each in queries]
    queries += re.findall(r"draftwire_\w+", (PROMETHEUS / "alerts.yml").read_text())
    command = ["prometheus", "--config.file", "prometheus.yml", "--storage.tsdb.path", "data"]
    command += ["--web.listen-address", f"127.0.0.1:{stack.ports[9090]}"]
    with process(command, stack.folder / "prometheus.log", cwd=stack.folder):
        wait_until(lambda: values("up") == [1] * 4)
        assert values("draftwire_drafters") == [3]
        wait_until(all_have_data)
