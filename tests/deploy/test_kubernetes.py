"""The manifests as kustomize builds them: by the Kubernetes schemas, and run as processes."""

import re
import subprocess
from contextlib import ExitStack
from urllib.request import urlopen

import grpc
import kubernetes_validate
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from kubernetes_validate.utils import ValidationError

from draftwire import Client, RequestError
from tests.support.compose import ROOT, free_ports, needs, wait_until
from tests.support.lockstep import greedy
from tests.support.processes import SMALL_TREES, Service

pytestmark = needs("kustomize")
FOLDER = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def objects():
    built = yaml.safe_load_all(subprocess.check_output(["kustomize", "build", FOLDER]))
    return {(each["kind"], each["metadata"]["name"]): each for each in built}


def pod_of(objects, role):
    template = objects["Deployment", role]["spec"]["template"]
    [container] = template["spec"]["containers"]
    return template["metadata"]["labels"], template["spec"], container


def options_of(container):
    return dict(each.split("=") for each in container["args"][1:])


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_every_object_fits_its_schema(objects, version):
    for each in objects.values():
        kubernetes_validate.validate(each, version, strict=True)
    misspelt = objects["Service", "openai"] | {"spec": {"selecter": {}}}
    with pytest.raises(ValidationError, match="selecter"):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_only_drafters_reach_the_draft_port_and_a_verifier_has_time_to_drain(objects):
    labels, pod, container = pod_of(objects, "verifier")
    drafter_labels, drafter_pod, _ = pod_of(objects, "drafter")
    policy, options = objects["NetworkPolicy", "verifier"]["spec"], options_of(container)
    assert policy["podSelector"]["matchLabels"] == labels
    [rule] = [e for e in policy["ingress"] if {"port": int(options["--draft-port"])} in e["ports"]]
    assert rule["from"] == [{"podSelector": {"matchLabels": drafter_labels}}]
    assert objects["Service", "verifiers"]["spec"]["selector"] == labels
    assert pod["nodeSelector"] != drafter_pod["nodeSelector"]
    age = 1.1 * int(options["--max-connection-age"])  # with gRPC's jitter
    assert objects["Deployment", "verifier"]["spec"]["minReadySeconds"] > age
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + int(options["--shutdown-grace"])


def is_serving(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        answer = check(health_pb2.HealthCheckRequest(), timeout=120, wait_for_ready=True)
    return answer.status == answer.SERVING


def test_the_pods_commands_pass_their_probes_and_give_the_metrics_to_scale_on(
    objects, zoo, tmp_path
):
    ports, http = free_ports(50051, 50052, 50053), free_ports("verifier", "drafter")
    models = {
        "verifier": ("--model", zoo.target),
        "drafter": ("--draft-model", zoo.draft, *SMALL_TREES),
    }
    with ExitStack() as stack:
        for role, model in models.items():
            _, pod, container = pod_of(objects, role)
            (folder := tmp_path / role).mkdir()
            [secret] = [each["secret"] for each in pod["volumes"] if "secret" in each]
            for item in secret["items"]:
                (folder / item["path"]).write_text(f"the-{item['key']}")
            local = {"0.0.0.0": "127.0.0.1", "verifiers": "127.0.0.1", "cuda": "cpu"}
            local |= ports | {8000: http[role], "/secrets": folder}
            line = "\n".join(container["args"])
            for old, new in local.items():
                line = re.sub(rf"(?<=[=:]){old}\b", str(new), line)
            stack.enter_context(Service(folder / "log", *line.split("\n"), *model))
        for role in models:
            container = pod_of(objects, role)[2]
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                port = ports[container[probe]["grpc"]["port"]]
                wait_until(lambda port=port: is_serving(port))

        address, request = f"127.0.0.1:{ports[50051]}", greedy([1, 2, 3], 100)
        with Client(address) as client, pytest.raises(RequestError, match="API key"):
            client.generate(request)
        with Client(address, api_key="the-api-key") as client:
            wait_until(lambda: client.generate(request).usage.drafted_steps)
        exposed = {role: urlopen(f"http://127.0.0.1:{http[role]}/metrics").read() for role in http}

    series = {}
    for rule in yaml.safe_load((FOLDER / "adapter-values.yaml").read_text())["rules"]["custom"]:
        for name in re.findall(r"draftwire_\w+", rule["seriesQuery"]):
            series[rule.get("name", {}).get("as", name)] = name
    for role in models:
        for metric in objects["HorizontalPodAutoscaler", role]["spec"]["metrics"]:
            name = series[metric["pods"]["metric"]["name"]]
            assert re.search(rf"^{name}\b", exposed[role].decode(), re.M)
