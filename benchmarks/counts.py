"""`python -m benchmarks.counts FILE`: counts steps for repeats, predictions and mixed loads."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import typer

from drafter_svc.settings import Method
from draftwire import Client, Request, RequestError, Sampling, Usage
from draftwire_cli.groups import ungrouped
from draftwire_cli.options import PairOptions
from draftwire_cli.prompts import pick, read_prompts
from draftwire_cli.terminal import launch_with_progress

GREEDY = Sampling(temperature=0)
WORDS_BETWEEN_EDITS = 15
LONG, SHORT = 8000, 5  # tokens


def edited(text: str) -> str:
    """In turn, a word is replaced, three are added, and three are left out."""
    words = re.findall(r"\s*\S+", text)
    for count, at in reversed([*enumerate(range(0, len(words), WORDS_BETWEEN_EDITS))][1:]):
        removed, added = [(3, ""), (1, " purple"), (0, " as it were")][count % 3]
        words[at : at + removed] = [added]
    return "".join(words)


def repeats(client: Client, requests: list[Request]) -> None:
    for name in ("first time", "second time"):
        _report(f"No draft model, {name}", [client.generate(each).usage for each in requests])


def predictions(client: Client, requests: list[Request]) -> None:
    """Each run has its own salt, so that no answer is remembered."""
    first = [client.generate(replace(each, cache_salt="first")) for each in requests]
    second = [
        client.generate(replace(each, cache_salt="second", prediction=edited(answer.text)))
        for each, answer in zip(requests, first, strict=True)
    ]
    if [each.token_ids for each in first] != [each.token_ids for each in second]:
        raise SystemExit("a prediction changed an answer")
    _report("No prediction", [each.usage for each in first])
    usage = _report("An edited prediction, its edits included", [each.usage for each in second])
    met, missed = usage.accepted_prediction_tokens, usage.rejected_prediction_tokens
    print(f"Predicted tokens: {met} accepted, {missed} rejected")


def behind_a_long_prompt(client: Client, address: str) -> None:
    """A plain request runs all the while, and its tokens count the passes."""
    passes: list[float] = []

    def keep_asking(asking: Client, request: Request, times: list[float]) -> None:
        with suppress(RequestError):  # when its client is closed
            for _ in asking.stream(request):
                times.append(time.perf_counter())

    with Client(address) as others:
        for request, times in (
            (Request([1], sampling=GREEDY, plain=True, ignore_eos=True), passes),
            (Request([100 + each % 1000 for each in range(LONG)], max_tokens=1), []),
        ):
            threading.Thread(target=keep_asking, args=(others, request, times)).start()
            time.sleep(2)
        for first in range(5):
            time.sleep(1.3)
            start = time.perf_counter()
            client.generate(Request(range(first, first + SHORT), max_tokens=1))
            end = time.perf_counter()
            time.sleep(0.1)  # for the other stream's token of the same pass
            count = sum(start < each < end + 0.1 for each in passes)
            print(
                f"{SHORT} tokens behind {LONG}: {end - start:.1f} s, in which {count} passes ended"
            )


def _report(name: str, usages: list[Usage]) -> Usage:
    usage = sum(usages, Usage())
    tokens, steps = usage.completion_tokens, usage.steps
    print(f"{name}: {tokens} tokens in {steps} steps, {tokens / steps:.2f} a step")
    return usage


def main(
    file: Path,
    *,
    per_group: int | None = None,
    group: list[str] | None = None,
    max_tokens: int = 96,
    pair: PairOptions,
) -> None:
    prompts = pick(read_prompts(file, raw=False), per_group, group or ())
    requests = [Request(each.content, max_tokens=max_tokens, sampling=GREEDY) for each in prompts]
    lookup = replace(pair, draft_model=None, drafting=replace(pair.drafting, method=Method.SUFFIX))
    with launch_with_progress(lookup) as services, Client(services.address) as client:
        repeats(client, requests)
    with launch_with_progress(pair) as services, Client(services.address) as client:
        predictions(client, requests)
        behind_a_long_prompt(client, services.address)


if __name__ == "__main__":
    typer.run(ungrouped(main))
