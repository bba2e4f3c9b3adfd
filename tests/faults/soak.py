"""`make soak`: many clients, and services that fail, as real processes with tiny models."""

import asyncio
import json
import os
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, aclosing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import median

import grpc
import psutil
import typer
import uvloop

from draftwire import AsyncClient, Completion, Message, Request, RequestError, Sampling
from tests.formats.files import with_tokenizer
from tests.support.chats import CLOCK, TAGS, TEMPLATE, WEATHER
from tests.support.compose import free_ports
from tests.support.models import END, Zoo, byte_tokenizer, edit_config
from tests.support.processes import FREE_PORTS, SMALL_TREES, Proxy, Service
from tests.support.telemetry import scrape

TIMEOUT = 1  # the verifier's, for a tree
MOST_GROWTH = 1.02  # of memory, from the second quarter of the run to the last
FAULTS = (
    "kill a verifier",
    "cut",
    "kill a drafter",
    "freeze",
    "delay",
    "silence",
    "stop a verifier",
)
CONTEXT, SALTS = 1024, 4
FILLING_WAVES = 8  # of 16 prompts, for two drafters that hold 48 each
SIZES = ("--max-context", CONTEXT, "--max-batch", 48)


def pairs(zoo, folder):
    """A target and its draft, for each kind of target. All of them take tools."""
    chat = {"template": TEMPLATE, "added": TAGS[2:]}
    own = {"chat": chat, "eos_token_id": END}
    quantised = with_tokenizer("compressed-w4", folder)
    byte_tokenizer(**chat).save_pretrained(quantised)
    edit_config(eos_token_id=END, max_position_embeddings=CONTEXT)(quantised)
    return {
        "recurrent": [zoo.model("qwen3_5_text", **own, noise=each) for each in (0.0, 0.02)],
        "dense": (zoo.model(**own), zoo.model(**own, noise=0.02)),
        "quantised": (quantised, quantised),
    }


def random_case(random, index):
    """A request, its kind, and its weight among the others. Most are short, as traffic is."""
    sampling = Sampling(
        temperature=random.choice([0, 1]),
        seed=random.getrandbits(32),
        top_k=random.choice([0, 20]),
        presence_penalty=random.choice([0, 0, 0.5]),
    )
    kind, prompt, answer, weight = {
        0: ("long prompts", (600, 900), (1, 8), 1),
        1: ("long answers", (1, 150), (30, 100), 1),
        2: ("predictions", (1, 20), (8, 24), 3),
        3: ("tools", (1, 1), (60, 60), 1),
    }.get(index % 8, ("short requests", (1, 24), (1, 6), 20))
    request = Request(
        [random.randrange(256) for _ in range(random.randint(*prompt))],
        max_tokens=random.randint(*answer),
        sampling=sampling,
        samples=3 if random.random() < 0.1 else 1,
        logprobs=random.choice([None, None, None, 2]),
        stop=random.choice([(), ("a",)]),
    )
    if kind == "predictions":  # text, since a prediction is
        letters = dict.fromkeys(byte_tokenizer().encode("bcdefghijk"), 100)
        request = replace(request, sampling=replace(sampling, logit_bias=letters))
    if kind == "tools":
        question, choice = Message("user", f"Weather {index}?"), random.choice([CLOCK, "required"])
        tools = {"tools": [WEATHER, CLOCK], "tool_choice": choice, "stop": ()}
        request = replace(request, prompt=[question], **tools)
    return request, kind, weight


def output_of(answers):
    return [
        (e.token_ids, e.text, e.logprobs, e.finish_reason, [c.arguments for c in e.tool_calls])
        for e in answers
    ]


class Soak:
    """Of two verifiers and two drafters, the first of each is never killed, to show a leak."""

    def __init__(self, target, draft, folder, stack):
        self._random, self.counts, self.problems = Random(0), Counter(), []
        kept = free_ports("--port", "--draft-port", "--http-port")  # over its restarts
        own = ("verifier", "--model", target, *SIZES, "--draft-timeout", TIMEOUT)
        own += ("--draft-patience", 0.1, "--shutdown-grace", 0.2)
        fixed = [word for pair in kept.items() for word in pair]
        self._verifiers = [
            stack.enter_context(Service(folder / f"verifier{n}", *own, *ports))
            for n, ports in enumerate([FREE_PORTS, fixed])
        ]
        self._proxies = [stack.enter_context(Proxy()) for _ in range(2)]
        own = ("drafter", "--draft-model", draft, "--http-port", 0, *SMALL_TREES, *SIZES)
        own += ("--lookup-memory", 1, "--verifier", f"127.0.0.1:{kept['--draft-port']}")
        self._drafters = [
            stack.enter_context(Service(folder / f"drafter{n}", *own, "--verifier", each.address))
            for n, each in enumerate(self._proxies)
        ]
        self._ports = [each.ports() for each in self._verifiers]
        for proxy, drafter in zip(self._proxies, self._drafters, strict=True):
            proxy.target = self._ports[0]["--draft-port"]
            drafter.logged("drafting for")
        self.memory = {"verifier": [], "drafter": []}

    async def run(self, requests, clients, calm):
        """Goes on until it has also tried each fault. `calm` is the seconds between two."""
        address = "ipv4:" + ",".join(each["--port"] for each in self._ports)
        async with AsyncClient(address) as client:
            cases = [random_case(self._random, index) for index in range(128)]
            cases = await asyncio.gather(*(self._with_answer(client, *each) for each in cases))
            # The caches take their memory as they fill, which is no leak.
            await self._fill_drafters(client)
            for salt in map(str, range(SALTS)):
                await asyncio.gather(*(self._ask(client, *each[:2], salt) for each in cases))
            self.counts.clear()
            self._requests, self._faults = requests, 0
            asking = (self._keep_asking(client, cases) for _ in range(clients))
            await asyncio.gather(self._keep_breaking(calm), self._keep_weighing(), *asking)
        await self._check_pages()
        self._check_logs()

    def growth(self):
        """For each service, its megabytes in the second quarter and in the last."""
        quarter = len(self.memory["verifier"]) // 4
        return {
            name: (median(sizes[quarter : 2 * quarter]), median(sizes[-quarter:]))
            for name, sizes in self.memory.items()
        }

    @property
    def _is_over(self):
        return self.counts["requests"] >= self._requests and self._faults >= len(FAULTS)

    async def _with_answer(self, client, request, kind, weight):
        answers = await client.generate_all(replace(request, plain=True))
        if kind == "predictions":
            text = answers[0].text
            request = replace(request, prediction=f"{text[:-3]}z{text[-2:]}")
        return request, answers, kind, weight

    async def _fill_drafters(self, client):
        """The cases' long prompts end too soon for a drafter to read much of them."""
        for wave in range(FILLING_WAVES):
            long = Request([1] * (CONTEXT - 32), max_tokens=12, ignore_eos=True)
            salts = (f"{wave}.{each}" for each in range(16))
            await asyncio.gather(*(client.generate(replace(long, cache_salt=e)) for e in salts))

    async def _keep_asking(self, client, cases):
        weights = [weight for *_, weight in cases]
        while not self._is_over:
            [(request, expected, kind, _)] = self._random.choices(cases, weights)
            self.counts.update(["requests", kind])
            try:
                salt = str(self._random.randrange(SALTS))
                self.counts[await self._ask(client, request, expected, salt)] += 1
            except AssertionError as error:
                self.problems.append(f"{error!r} for {request}")

    async def _ask(self, client, request, expected, salt):
        luck, chunks, outcome = self._random.random(), [], "finished"
        timeout = self._random.uniform(0, 1) if luck < 0.05 else None
        patience = self._random.randint(1, 8) if luck > 0.85 else None
        request = replace(request, cache_salt=salt)
        try:
            async with aclosing(client.stream(request, timeout=timeout)) as stream:
                async for chunk in stream:
                    chunks.append(chunk)
                    if len(chunks) == patience:
                        outcome = "cancelled"
                        break
        except RequestError as error:
            if timeout is None or error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise AssertionError(f"{error.code.name} in {timeout} s: {error}") from error
            outcome = "past their deadline"
        for index, answer in enumerate(expected):
            tokens = tuple(t for e in chunks if e.sample_index == index for t in e.token_ids)
            assert tokens == answer.token_ids[: len(tokens)], "wrong tokens"
        if outcome == "finished":
            assert output_of(Completion.join_all(chunks)) == output_of(expected), "wrong answer"
        for each in chunks:
            self.counts["tokens"] += len(each.token_ids)
            self.counts["drafted tokens"] += len(each.token_ids) * each.from_draft
            self.counts["tool calls"] += len(each.tool_calls)
            if each.usage:
                self.counts["predicted tokens"] += each.usage.accepted_prediction_tokens
        return outcome

    async def _keep_breaking(self, calm):
        for fault in cycle(FAULTS):
            await asyncio.sleep(self._random.uniform(0.5, 1.5) * calm)
            if self._is_over:
                return
            if fault.endswith("verifier"):
                await self._restart(self._verifiers[1], "serving the", is_gentle="stop" in fault)
            elif fault == "kill a drafter":
                await self._restart(self._drafters[1], "drafting for")
            else:
                await self._disturb(fault, self._random.randrange(2))
            self.counts[f"faults: {fault}"] += 1
            self._faults += 1

    async def _restart(self, service, readiness, *, is_gentle=False):
        await asyncio.to_thread(service.logged, readiness)
        (service.process.terminate if is_gentle else service.process.kill)()
        await asyncio.to_thread(service.process.wait)
        service.start()

    async def _disturb(self, fault, index):
        proxy, drafter = self._proxies[index], self._drafters[index]
        if fault == "freeze":
            drafter.process.send_signal(signal.SIGSTOP)
        elif fault == "cut":
            proxy.cut()
        else:
            proxy.delay = self._random.uniform(0, TIMEOUT) if fault == "delay" else None
        await asyncio.sleep(self._random.uniform(0.5, 1.5 * TIMEOUT))
        drafter.process.send_signal(signal.SIGCONT)
        if proxy.delay is None:  # bytes were lost
            proxy.cut()
        proxy.delay = 0

    async def _keep_weighing(self):
        while not self._is_over:
            for name, service in (("verifier", self._verifiers[0]), ("drafter", self._drafters[0])):
                resident = psutil.Process(service.process.pid).memory_info().rss
                self.memory[name].append(resident / 1e6)
            await asyncio.sleep(1)

    async def _check_pages(self):
        for each in self._drafters:
            await asyncio.to_thread(each.logged, "drafting for")
        await asyncio.to_thread(self._verifiers[1].ports)
        drafters = [each.logged(r'health is on \S+ and (\S+)"')[1] for each in self._drafters]
        for _ in range(100):
            verifiers = [await scrape(each["--http-port"]) for each in self._ports]
            held = [each("draftwire_kv_pages", state="held") for each in verifiers]
            held += [(await scrape(each))("draftwire_drafter_held_pages") for each in drafters]
            attached = [each("draftwire_drafters") for each in verifiers]
            if not any(held) and attached == [2, 2]:
                return
            await asyncio.sleep(0.3)
        self.problems.append(f"pages held: {held}; drafters: {attached}")

    def _check_logs(self):
        """Failover would hide a crash, and a drafter that takes a good verifier for a bad one."""
        for service in (*self._verifiers, *self._drafters):
            for line in service.log.read_text().splitlines():
                if (
                    not line.startswith("{")
                    or json.loads(line)["level"] == "ERROR"
                    or "dropped the verifier" in line
                ):
                    self.problems.append(f"{service.log.name} logged {line}")


def main(requests: int = 200_000, clients: int = 96, calm: float = 10):
    """The kinds of target share the requests evenly, and run one after another."""
    os.environ["OMP_NUM_THREADS"] = "1"  # four services share the cores
    problems = []
    with tempfile.TemporaryDirectory() as root:
        kinds = pairs(Zoo(Path(root)), Path(root))
        for kind, pair in kinds.items():
            start = time.monotonic()
            with ExitStack() as stack:
                soak = Soak(*pair, Path(root), stack)
                uvloop.run(soak.run(-(-requests // len(kinds)), clients, calm))
            print(f"\nA {kind} target, for {(time.monotonic() - start) / 60:.1f} minutes")
            print(*(f"{name}: {count}" for name, count in sorted(soak.counts.items())), sep="\n")
            for name, (early, late) in soak.growth().items():
                print(f"{name}: {early:.1f} MB in the second quarter, {late:.1f} MB in the last")
                if late > MOST_GROWTH * early:
                    soak.problems.append(f"the {name}'s memory grew")
            print(f"problems: {len(soak.problems)}", *soak.problems[:10], sep="\n", flush=True)
            problems += soak.problems
    raise typer.Exit(bool(problems))


if __name__ == "__main__":
    typer.run(main)
