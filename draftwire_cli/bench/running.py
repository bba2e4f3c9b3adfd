"""Runs the systems in turn on each wave of requests, round after round."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice, product
from multiprocessing.pool import ThreadPool
from pathlib import Path

from draftwire import DraftwireError, Request, RequestError
from draftwire.settings import ModelSettings
from draftwire_cli.bench.figures import Figures, Rounds, summarise
from draftwire_cli.bench.prompts import Prompt
from draftwire_cli.bench.systems import Answer, System
from draftwire_cli.terminal import console, printable, show_error
from draftwire_cli.timing import together
from verifier_svc.prompts import encode_prompt

WARM_UP_TOKENS = 8

Case = tuple[str, Request]  # a request, after its prompt's group


def cases_of(
    prompts: list[Prompt], file: Path, target: ModelSettings, template: Request
) -> Iterator[Case]:
    """Tokenizes as the verifier would, so that a bad line is named before any weights load."""
    from draftwire.model.checkpoint import Checkpoint  # imports torch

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
    systems: dict[str, System], cases: list[Case], *, rounds: int, concurrency: int = 1
) -> list[Figures]:
    """A wave is `concurrency` requests sent at once. The first prompts fill the last wave up.

    A system that fails is named and left out, unless it is the first.
    """
    waves = [
        list(islice(cycle(cases), start, start + concurrency))
        for start in range(0, len(cases), concurrency)
    ]
    shortest = min((request for _, request in cases), key=lambda each: len(each.prompt))
    for system in systems.values():
        system(replace(shortest, max_tokens=WARM_UP_TOKENS))
    results: dict[str, Rounds] = {name: [[] for _ in range(rounds)] for name in systems}
    ours = next(iter(results.values()))
    with ThreadPool(concurrency) as pool:
        for round_, (index, wave), name in product(range(rounds), enumerate(waves, 1), systems):
            if name not in results:
                continue
            try:
                answers = pool.map(systems[name], [request for _, request in wave], chunksize=1)
            except DraftwireError as error:
                if results.pop(name) is ours:
                    raise
                show_error(f"{name} is left out: {error}")
                continue
            results[name][round_].append(answers)
            place = f"{concurrency} at once, round {round_ + 1}/{rounds}, wave {index}/{len(waves)}"
            console.print(printable(f"{place}, {name}: {_progress(answers)}"))
    groups = [group for wave in waves for group, _ in wave]
    return [summarise(name, each, ours, groups) for name, each in results.items()]


def _progress(answers: list[Answer]) -> str:
    rate = together([each.watch for each in answers]).decode_rate
    cached = any(each.usage.cached_tokens for each in answers)
    warning = "; its prompt cache is on, so its prefill is not comparable" if cached else ""
    return (f"{rate:.2f} tokens/s" if rate else "one step") + warning
