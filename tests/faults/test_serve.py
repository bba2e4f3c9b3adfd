"""`draftwire serve`, when its children, its log or its launcher fail."""

import json
import re
import socket
from contextlib import ExitStack, suppress
from urllib.request import urlopen

import psutil
import pytest

from draftwire import Client, Guide, RequestError
from tests.support.compose import free_ports, wait_until
from tests.support.lockstep import greedy
from tests.support.models import END, stock_greedy
from tests.support.processes import FREE_PORTS, MAIN, SMALL_TREES, Service

PROMPT = (9, 8, 7)
READY = r"ready on (\S+) for gRPC, http://(\S+)/v1 for the OpenAI API, and (\S+) for drafters\n"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def children_of(service):
    return sorted(psutil.Process(service.process.pid).children(), key=lambda each: each.pid)


def is_open(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def metric(address, name):
    text = urlopen(f"http://{address}/metrics").read().decode()
    return float(re.search(rf"^draftwire_{name}\b\S* (\S+)", text, re.M)[1])


def test_a_lost_drafter_is_restarted_with_back_off_and_a_lost_verifier_ends_all(
    zoo, tmp_path, stack
):
    options = zoo.target, "--method=suffix", *FREE_PORTS, "--max-model-len=99"
    service = stack.enter_context(Service(tmp_path / "log", "serve", *options))
    address, http, _ = service.logged(READY).groups()
    client = stack.enter_context(Client(address))
    assert (client.model_info().name, client.model_info().max_context) == (zoo.target, 99)
    for pause in (1, 2):
        wait_until(lambda: client.model_info().drafters == 1)
        assert json.load(urlopen(f"http://{http}/health")) == {"status": "ok", "drafters": 1}
        children_of(service)[1].kill()
        service.logged(f'"WARNING".*drafter was ended by signal 9.* restarts in {pause} s')
    wait_until(lambda: client.model_info().drafters == 1)
    verifier, drafter = children_of(service)
    verifier.kill()
    assert service.process.wait(60) == 1
    assert service.log.read_text().endswith("draftwire: the verifier was ended by signal 9\n")
    assert not drafter.is_running()


@pytest.mark.parametrize(
    "fault",
    ["os.close(2); sys.stderr = None", "r, w = os.pipe(); os.dup2(w, 2); os.close(r)"],
    ids=["closed", "broken"],
)
def test_without_a_log_it_outlives_its_drafter_and_a_kill_frees_its_ports(
    zoo, tmp_path, stack, fault
):
    ports = free_ports("--port", "--draft-port", "--http-port")
    options = [word for pair in ports.items() for word in pair]
    arguments = "serve", zoo.target, "--method=suffix", *options, "--shutdown-grace=600"
    service = stack.enter_context(
        Service(tmp_path / "log", *arguments, code=f"import os, sys; {fault}; {MAIN}")
    )
    wait_until(lambda: is_open(ports["--port"]))
    client = stack.enter_context(Client(f"127.0.0.1:{ports['--port']}"))

    def has_a_drafter():
        with suppress(RequestError):
            return client.model_info().drafters

    wait_until(has_a_drafter)
    client.generate(greedy(PROMPT, 200))  # by now the launcher has heard that both are ready
    (first := children_of(service)[1]).kill()
    wait_until(lambda: not first.is_running())
    wait_until(has_a_drafter)

    # This answer is so large that it cannot end before it is read, and would use all the grace.
    next(unread := client.stream(greedy(PROMPT, 2000, samples=32, logprobs=20)))
    service.kill()
    wait_until(lambda: not any(map(is_open, ports.values())))
    unread.close()


def test_a_log_that_nobody_reads_loses_lines_and_nothing_else(zoo, tmp_path, stack):
    ports = free_ports("--port", "--draft-port", "--http-port")
    options = [word for pair in ports.items() for word in pair]
    code = "import os, fcntl; os.dup2(os.pipe()[1], 2); fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 4096)"
    code += f"; from draftwire.telemetry import stderr; stderr.MOST_HELD = 4096; {MAIN}"
    arguments = "verifier", "--model", zoo.target, *options
    service = stack.enter_context(Service(tmp_path / "log", *arguments, code=code))
    client = stack.enter_context(Client(f"127.0.0.1:{ports['--port']}"))

    def is_serving():
        with suppress(RequestError):
            return client.model_info()

    wait_until(is_serving)
    for _ in range(100):
        client.generate(greedy(PROMPT, 1), timeout=60)
    assert 50 < metric(f"127.0.0.1:{ports['--http-port']}", "log_lines_dropped_total") < 100
    service.process.terminate()
    assert service.process.wait(60) == 0


def test_the_limit_on_files_is_raised_and_the_log_says_when_it_is_reached(zoo, tmp_path, stack):
    code = f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (100, 300)); {MAIN}"
    arguments = "verifier", "--model", zoo.target, *FREE_PORTS
    service = stack.enter_context(Service(tmp_path / "log", *arguments, code=code))
    ports = service.ports()

    def crowd(count):
        for _ in range(count):
            stack.enter_context(socket.create_connection(ports["--http-port"].split(":")))

    crowd(110)
    with Client(ports["--port"]) as client:
        guided = greedy(PROMPT, 9, guide=Guide(choice=["yes"]), stop_token_ids=[END])
        assert client.generate(guided, timeout=100).text == "yes"
    crowd(200)
    service.logged(r"new connections fail: Too many open files \(ulimit -n is 300\)")


def test_it_splits_its_target_over_ranks_and_drafts_for_them(zoo, tmp_path, stack):
    options = zoo.target, "--draft-model", zoo.draft, *SMALL_TREES, *FREE_PORTS, "-tp", 2
    service = stack.enter_context(Service(tmp_path / "log", "serve", *options))
    with Client(service.logged(READY)[1]) as client:
        answer = client.generate(greedy(PROMPT, 200))
    assert answer.token_ids[:60] == stock_greedy(zoo.target, PROMPT, 60)
    assert answer.usage.accepted_tokens
    children = children_of(service)
    service.process.terminate()
    assert (len(children), service.process.wait(60)) == (3, 0)
    assert not any(each.is_running() for each in children)
