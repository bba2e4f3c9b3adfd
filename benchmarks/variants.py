"""`python -m benchmarks.variants WHAT FILE`: times configurations of Draftwire side by side."""

import itertools
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from benchmarks.slow_link import launch_apart
from drafter_svc.settings import Method, TreeLimits
from draftwire import Client, Request, Sampling
from draftwire_cli.bench.figures import Figures
from draftwire_cli.bench.report import show
from draftwire_cli.bench.running import measure
from draftwire_cli.bench.systems import System, draftwire_system
from draftwire_cli.bench.traffic import Codec, Pace, Traffic
from draftwire_cli.groups import ungrouped
from draftwire_cli.launcher import Services
from draftwire_cli.options import PairOptions
from draftwire_cli.prompts import pick, read_prompts
from draftwire_cli.terminal import launch_with_progress
from tests.support.release import release_python
from verifier_svc.settings import Overlap

ROUND_TRIP = 0.05  # seconds


class What(StrEnum):
    OVERLAP = "overlap"
    RULES = "rules"
    USELESS = "useless"
    CONTROL = "control"
    PARTS = "parts"
    METHODS = "methods"
    DRAFTS = "drafts"


class Variants:
    """Each of What is a method, which starts its services and gives its systems."""

    def __init__(self, pair: PairOptions, stack: ExitStack) -> None:
        self._pair, self._stack = pair, stack
        self.services: list[Services] = []

    def overlap(self) -> dict[str, System]:
        def client(overlap: Overlap) -> Client:
            return self._connect(launch_apart(replace(self._pair, overlap=overlap), ROUND_TRIP))

        clients = {"overlap by default": client(Overlap.AUTO), "overlap off": client(Overlap.OFF)}
        return _with_plain(clients)

    def rules(self) -> dict[str, System]:
        fixed = TreeLimits(max_depth=3, min_score=0, fixed_budget=True)
        clients = {
            "chain": self._client(lookup=False, limits=replace(fixed, max_children=1)),
            "tree": self._client(lookup=False, limits=replace(fixed, max_children=2, max_nodes=5)),
        }
        return {
            f"{shape}, {rule}": system
            for shape, client in clients.items()
            for rule, system in (
                ("rejection", draftwire_system(client)),
                ("shared noise", _seeded(draftwire_system(client))),
            )
        } | {"plain": draftwire_system(clients["chain"], plain=True)}

    def useless(self) -> dict[str, System]:
        folder = self._stack.enter_context(TemporaryDirectory())
        _save_scrambled(self._pair.drafter().model.name, folder)
        useless = self._client(replace(self._pair, draft_model=folder), lookup=False)
        clients = {"default": self._client(), "useless draft": useless}
        # Two verifiers can differ by a tenth, so each is compared with its own plain decoding.
        return {
            name + suffix: draftwire_system(client, plain=bool(suffix))
            for name, client in clients.items()
            for suffix in ("", ", plain")
        }

    def control(self) -> dict[str, System]:
        """The two plain systems are one, so what sets them apart is the machine's noise."""
        plain = draftwire_system(client := self._client(), plain=True)
        return {"plain": plain, "default": draftwire_system(client), "plain again": plain}

    def parts(self) -> dict[str, System]:
        return _with_plain(
            {
                "default": self._client(),
                "in process": self._client(replace(self._pair, in_process=True)),
                "16-bit draft": self._client(int8_draft=False),
            }
        )

    def methods(self) -> dict[str, System]:
        no_draft = replace(self._pair, draft_model=None)
        return _with_plain(
            {
                "draft and lookup": self._client(),
                "draft alone": self._client(lookup=False),
                "suffix": self._client(no_draft, method=Method.SUFFIX),
                "ngram": self._client(no_draft, method=Method.NGRAM),
            }
        )

    def drafts(self) -> dict[str, System]:
        """`make test-system` installs the release."""
        clients = {"default": self._client()}
        clients |= {f"{bits}-bit draft": self._client(draft_bits=bits) for bits in (8, 4)}
        address = self._stack.enter_context(_release())
        clients["release"] = self._stack.enter_context(Client(address))
        return {name: draftwire_system(client) for name, client in clients.items()}

    def _client(self, pair: PairOptions | None = None, **drafting: Any) -> Client:
        pair = replace(pair or self._pair, drafting=replace(self._pair.drafting, **drafting))
        return self._connect(launch_with_progress(pair))

    def _connect(self, launching: AbstractContextManager[Services]) -> Client:
        self.services.append(services := self._stack.enter_context(launching))
        return self._stack.enter_context(Client(services.address))


def _with_plain(clients: dict[str, Client]) -> dict[str, System]:
    systems = {name: draftwire_system(client) for name, client in clients.items()}
    return systems | {"plain": draftwire_system(next(iter(clients.values())), plain=True)}


def _seeded(system: System) -> System:
    """Each request has a seed of its own, so a repeated prompt is a new sample under both rules."""
    seeds = itertools.count()
    return lambda request: system(
        replace(request, sampling=replace(request.sampling, seed=next(seeds)))
    )


@contextmanager
def _release() -> Iterator[str]:
    """Serves its default pair."""
    ports = ["--port=0", "--draft-port=0", "--http-port=0"]
    with TemporaryDirectory() as folder:
        command = [release_python(Path(folder)), "-m", "draftwire_cli", "serve", *ports]
        with (Path(folder) / "log").open("w+") as log:
            process = subprocess.Popen([*command, "--no-prefix-cache"], cwd=folder, stderr=log)
            try:
                while not (ready := re.search(r"ready on (\S+)\n", Path(log.name).read_text())):
                    if process.poll() is not None:
                        raise RuntimeError(Path(log.name).read_text())
                    time.sleep(1)
                yield ready[1]
            finally:
                process.terminate()
                process.wait()


def _show_drafting_time(results: list[Figures]) -> None:
    for each in results:
        if each.drafted_share and each.acceptance_length and each.acceptance_length > 1:
            accepted = each.drafted_share * (each.acceptance_length - 1)
            time_each = each.step_ms["draft"] / accepted
            print(f"{each.system}: {time_each:.2f} ms of drafting for each accepted token")


def _save_scrambled(name: str, folder: str) -> None:
    """The draft with its vocabulary shuffled: as costly as ever, and right only by chance."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    factory: Any = AutoModelForCausalLM
    model = factory.from_pretrained(name, dtype="auto")
    table = model.get_output_embeddings().weight.data
    table.copy_(table[torch.randperm(len(table), generator=torch.manual_seed(0))])
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def main(
    what: What,
    file: Path,
    *,
    per_group: int | None = None,
    group: list[str] | None = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    concurrency: Annotated[list[int] | None, typer.Option(min=1)] = None,
    max_tokens: int = 96,
    temperature: float = 0.0,
    pair: PairOptions,
) -> None:
    if what == What.RULES and not temperature:
        raise typer.BadParameter("greedy requests all take one rule: give --temperature")
    pair = replace(pair, target=replace(pair.target, prefix_cache=False))
    template = Request("", max_tokens=max_tokens, sampling=Sampling(temperature=temperature))
    prompts = pick(read_prompts(file, raw=False), per_group, group or ())
    traffic = Traffic(prompts, Codec(pair.verifier().model), template)
    traffic.check(file)
    with ExitStack() as stack:
        variants = Variants(pair, stack)
        systems: dict[str, System] = getattr(variants, what)()
        for count in concurrency or [1]:
            *_, last = measure(systems, traffic, variants.services, rounds=rounds, pace=Pace(count))
            show(last)
            _show_drafting_time(last)


if __name__ == "__main__":
    typer.run(ungrouped(main))
