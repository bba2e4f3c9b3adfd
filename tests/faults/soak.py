"""`make soak`: many clients and failing drafters, against real processes with tiny models."""

import asyncio
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median

import grpc
import psutil
import typer

from draftwire import AsyncClient, Completion, Request, RequestError, Sampling
from tests.support.models import Zoo
from tests.support.processes import FREE_PORTS, SMALL_TREES, Proxy, Service
from tests.support.telemetry import scrape

TIMEOUT = 2  # the verifier's, for a tree
MOST_GROWTH = 1.02  # of memory, from the second quarter of the run to the last


def random_request(random):
    sampling = Sampling(
        temperature=random.choice([0, 1]),
        seed=random.getrandbits(32),
        top_k=random.choice([0, 20]),
        presence_penalty=random.choice([0, 0, 0.5]),
    )
    return Request(
        [random.randrange(256) for _ in range(random.randint(1, 150))],
        max_tokens=random.randint(1, 100),
        sampling=sampling,
        samples=random.choice([1, 1, 1, 3]),
        logprobs=random.choice([None, None, 2]),
        stop=random.choice([(), ("a",)]),
    )


def output_of(answers):
    return [(e.token_ids, e.text, e.logprobs, e.finish_reason) for e in answers]


class Soak:
    """Of its two drafters, only the second is ever killed, so that the first could show a leak."""

    def __init__(self, zoo, folder, stack):
        self._random, self.counts, self.problems = Random(0), Counter(), []
        sizes = ("--max-context", 256, "--max-batch", 48)
        own = ("verifier", "--model", zoo.target, *FREE_PORTS, "--draft-timeout", TIMEOUT)
        self._verifier = stack.enter_context(Service(folder / "verifier", *own, *sizes))
        self._proxies = [stack.enter_context(Proxy()) for _ in range(2)]
        own = ("drafter", "--draft-model", zoo.draft, "--http-port", 0, *SMALL_TREES, *sizes)
        self._drafters = [
            stack.enter_context(Service(folder / f"drafter{n}", *own, "--verifier", each.address))
            for n, each in enumerate(self._proxies)
        ]
        self._ports = self._verifier.ports()
        for proxy, drafter in zip(self._proxies, self._drafters, strict=True):
            proxy.target = self._ports["--draft-port"]
            drafter.logged("drafting for")
        self.memory = {"verifier": [], "drafter": []}

    async def run(self, seconds, clients):
        async with AsyncClient(self._ports["--port"]) as client:
            requests = [random_request(self._random) for _ in range(128)]
            plain = (client.generate_all(replace(each, plain=True)) for each in requests)
            cases = list(zip(requests, await asyncio.gather(*plain), strict=True))
            # The drafters' caches take their memory as they fill, which is no leak.
            await asyncio.gather(*(self._ask(client, *each) for each in cases))
            self.counts.clear()
            self._end = time.monotonic() + seconds
            asking = (self._keep_asking(client, cases) for _ in range(clients))
            await asyncio.gather(self._keep_breaking(), self._keep_weighing(), *asking)
        await self._check_pages()

    def growth(self):
        """For each service, its megabytes in the second quarter and in the last."""
        quarter = len(self.memory["verifier"]) // 4
        return {
            name: (median(sizes[quarter : 2 * quarter]), median(sizes[-quarter:]))
            for name, sizes in self.memory.items()
        }

    async def _keep_asking(self, client, cases):
        while time.monotonic() < self._end:
            request, expected = self._random.choice(cases)
            salted = replace(request, cache_salt=str(self._random.randrange(4)))
            try:
                self.counts[await self._ask(client, salted, expected)] += 1
            except (RequestError, AssertionError) as error:
                self.problems.append(f"{error!r} for {request}")

    async def _ask(self, client, request, expected):
        luck, chunks, outcome = self._random.random(), [], "finished"
        timeout = self._random.uniform(0, 2) if luck < 0.05 else None
        patience = self._random.randint(1, 30) if luck > 0.85 else None
        try:
            async with aclosing(client.stream(request, timeout=timeout)) as stream:
                async for chunk in stream:
                    chunks.append(chunk)
                    if len(chunks) == patience:
                        outcome = "cancelled"
                        break
        except RequestError as error:
            if timeout is None or error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            outcome = "past their deadline"
        for index, answer in enumerate(expected):
            tokens = tuple(t for e in chunks if e.sample_index == index for t in e.token_ids)
            assert tokens == answer.token_ids[: len(tokens)], "wrong tokens"
        if outcome == "finished":
            assert output_of(Completion.join_all(chunks)) == output_of(expected), "wrong answer"
        self.counts["tokens"] += sum(len(each.token_ids) for each in chunks)
        self.counts["drafted tokens"] += sum(len(e.token_ids) for e in chunks if e.from_draft)
        return outcome

    async def _keep_breaking(self):
        faults = ["cut", "kill", "freeze", "delay", "silence"]
        while time.monotonic() < self._end:
            faults.append(fault := faults.pop(0))
            index = 1 if fault == "kill" else self._random.randrange(2)
            proxy, drafter = self._proxies[index], self._drafters[index]
            if fault == "kill" and "drafting for" in drafter.log.read_text():
                drafter.kill()
                drafter.start()
            elif fault == "freeze":
                drafter.process.send_signal(signal.SIGSTOP)
            elif fault in ("delay", "silence"):
                proxy.delay = self._random.uniform(0, TIMEOUT) if fault == "delay" else None
            else:
                fault = "cut"
                proxy.cut()
            self.counts[f"faults: {fault}"] += 1
            await asyncio.sleep(self._random.uniform(0.5, 1.5 * TIMEOUT))
            drafter.process.send_signal(signal.SIGCONT)
            if proxy.delay is None:  # bytes were lost
                proxy.cut()
            proxy.delay = 0
            await asyncio.sleep(self._random.uniform(1, 3))

    async def _keep_weighing(self):
        while time.monotonic() < self._end:
            for name, service in (("verifier", self._verifier), ("drafter", self._drafters[0])):
                self.memory[name].append(
                    psutil.Process(service.process.pid).memory_info().rss / 1e6
                )
            await asyncio.sleep(1)

    async def _check_pages(self):
        for each in self._drafters:
            await asyncio.to_thread(each.logged, "drafting for")
        drafters = [each.logged(r'health is on \S+ and (\S+)"')[1] for each in self._drafters]
        for _ in range(100):
            verifier = await scrape(self._ports["--http-port"])
            held = [verifier("draftwire_kv_pages", state="held")]
            held += [(await scrape(each))("draftwire_drafter_held_pages") for each in drafters]
            if not any(held) and verifier("draftwire_drafters") == 2:
                return
            await asyncio.sleep(0.3)
        self.problems.append(f"pages held: {held}; drafters: {verifier('draftwire_drafters')}")


def main(minutes: float = 20, clients: int = 64):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        soak = Soak(Zoo(Path(folder)), Path(folder), stack)
        asyncio.run(soak.run(60 * minutes, clients))
    for name, count in sorted(soak.counts.items()):
        print(f"{name}: {count}")
    for name, (early, late) in soak.growth().items():
        print(f"{name}: {early:.1f} MB in the second quarter, {late:.1f} MB in the last")
        if late > MOST_GROWTH * early:
            soak.problems.append(f"the {name}'s memory grew")
    print(*soak.problems[:20] or ["no request failed or was wrong, and no page is held"], sep="\n")
    raise typer.Exit(bool(soak.problems))


if __name__ == "__main__":
    typer.run(main)
