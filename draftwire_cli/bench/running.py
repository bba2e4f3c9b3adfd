"""Runs the systems in turn on each wave of requests, round after round."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import cycle, islice, product
from multiprocessing.pool import ThreadPool
from pathlib import Path

from draftwire import DraftwireError, Request, RequestError
from draftwire.settings import ModelSettings
from draftwire_cli.bench.figures import Figures, Rounds, summarise
from draftwire_cli.bench.prompts import Prompt
from draftwire_cli.bench.systems import Answer, System
from draftwire_cli.launcher import Services
from draftwire_cli.terminal import console, printable, show_error
from draftwire_cli.timing import together
from verifier_svc.api.prompts import encode_prompt

WARM_UP_TOKENS = 8

Case = tuple[str, Request]  # a request, after its prompt's group


def cases_of(
    prompts: list[Prompt], file: Path, target: ModelSettings, template: Request
) -> Iterator[Case]:
    """Tokenizes as the verifier would, so that a bad line is named before any weights load."""
    from draftwire.weights.checkpoint import Checkpoint  # imports torch

    checkpoint = Checkpoint(target.name, target.revision)
    for prompt in prompts:
        try:
            tokens = encode_prompt(
                prompt.content,
                checkpoint.tokenizer,
                vocab_size=checkpoint.config.vocab_size,
                max_context=target.max_context or checkpoint.config.max_position_embeddings,
            )
        except RequestError as error:
            raise DraftwireError(f"{file}, line {prompt.line}: {error}") from None
        yield prompt.group, replace(template, prompt=tokens)


def measure(
    systems: dict[str, System],
    cases: list[Case],
    services: Collection[Services],
    *,
    rounds: int,
    concurrency: int = 1,
) -> Iterator[list[Figures]]:
    """Gives the figures so far after each round.

    A wave is `concurrency` requests sent at once. The first prompts fill the last wave up.
    A system that fails is named and left out. If it is the first, or one of `services` ends, the
    run fails: without its drafter, a verifier would go on plainly under the same name.
    """
    waves = [
        list(islice(cycle(cases), start, start + concurrency))
        for start in range(0, len(cases), concurrency)
    ]
    groups = [group for wave in waves for group, _ in wave]
    results: dict[str, Rounds] = {name: [] for name in systems}
    ours = next(iter(results.values()))

    def run(name: str, requests: list[Request]) -> list[Answer]:
        try:
            return pool.map(systems[name], requests, chunksize=1)
        except DraftwireError as error:
            if results.pop(name) is ours:
                raise
            show_error(f"{name} is left out: {error}")
            return []
        finally:
            for each in services:
                each.check()

    shortest = min((request for _, request in cases), key=lambda each: len(each.prompt))
    with ThreadPool(concurrency) as pool:
        for name in systems:
            run(name, [replace(shortest, max_tokens=WARM_UP_TOKENS)])
        for round_ in range(rounds):
            order = deque(results)
            order.rotate(-round_)  # so that no system always has the same place
            for each in results.values():
                each.append([])
            for (index, wave), name in product(enumerate(waves, 1), order):
                if name in results and (answers := run(name, [request for _, request in wave])):
                    results[name][-1].append(answers)
                    place = f"round {round_ + 1}/{rounds}, wave {index}/{len(waves)}"
                    line = f"{concurrency} at once, {place}, {name}: {_progress(answers)}"
                    console.print(printable(line))
            yield [summarise(name, each, ours, groups) for name, each in results.items()]


def _progress(answers: list[Answer]) -> str:
    rate = together([each.watch for each in answers]).decode_rate
    return f"{rate:.2f} tokens/s" if rate else "one step"
