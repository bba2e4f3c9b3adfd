"""`python -m benchmarks.tracing FILE`: what tracing every step costs.

One pair of services answers each prompt twice, traced and not, in alternating order. Trees have a
fixed budget, so both answers take the same steps.
"""

import os
import socket
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated

import typer
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON

from draftwire import Client, Request, Sampling
from draftwire_cli.bench.systems import Answer, draftwire_system
from draftwire_cli.bench.traffic import Codec, Traffic
from draftwire_cli.groups import ungrouped
from draftwire_cli.options import PairOptions
from draftwire_cli.prompts import pick, read_prompts
from draftwire_cli.terminal import launch_with_progress
from tests.support.collector import collecting

# The services follow their caller's choice.
TRACERS = {
    traced: TracerProvider(sampler).get_tracer("benchmark")
    for traced, sampler in ((False, ALWAYS_OFF), (True, ALWAYS_ON))
}


def main(
    file: Path,
    *,
    per_group: int | None = None,
    group: list[str] | None = None,
    rounds: Annotated[int, typer.Option(min=2)] = 4,
    max_tokens: Annotated[int, typer.Option(min=8, max=128)] = 48,  # within --max-step-spans
    dead_collector: bool = False,
    pair: PairOptions,
) -> None:
    chains = replace(pair.drafting.limits, fixed_budget=True, max_depth=3, max_children=1)
    fixed = replace(pair.drafting, limits=chains)
    pair = replace(pair, target=replace(pair.target, prefix_cache=False), drafting=fixed)
    template = Request("", max_tokens=max_tokens, sampling=Sampling(temperature=0), ignore_eos=True)
    prompts = pick(read_prompts(file, raw=False), per_group, group or ())
    traffic = Traffic(prompts, Codec(pair.verifier().model), template)
    traffic.check(file)
    requests = [traffic.request(each, [], "", "") for each in prompts]
    with ExitStack() as stack:
        collector = stack.enter_context(collecting())
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        endpoint = f"http://127.0.0.1:{silent}" if dead_collector else collector.endpoint
        # Spans go out at once, so that a traced answer pays for its own export.
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_BSP_SCHEDULE_DELAY="500")
        address = stack.enter_context(launch_with_progress(pair)).address
        system = draftwire_system(stack.enter_context(Client(address)))
        system(requests[0])
        answers: dict[bool, list[Answer]] = {False: [], True: []}
        for round_ in range(rounds):
            for request in requests:
                for traced in sorted(TRACERS, reverse=bool(round_ % 2)):
                    with TRACERS[traced].start_as_current_span("request"):
                        answers[traced].append(system(request))
    batches = [batch for each in collector.traces.requests for batch in each.resource_spans]
    spans = sum(len(scope.spans) for batch in batches for scope in batch.scope_spans)
    print(f"{len(answers[True])} pairs of answers, {spans} spans received")
    _report(answers[False], answers[True])


def _report(untraced: list[Answer], traced: list[Answer]) -> None:
    def step_ms(answer: Answer, *parts: str) -> float:
        seconds: float = sum(getattr(answer.profile, f"{part}_seconds") for part in parts)
        return 1000 * seconds / (answer.usage.steps - 1)

    whole = ("draft", "wire", "forward", "verify")
    usual = fmean(step_ms(each, *whole) for each in untraced)
    print(f"a step takes {usual:.1f} ms untraced; tracing adds, with the standard error:")
    for name, parts in (("to the step", whole), ("to its wire time", ("wire",))):
        pairs = zip(untraced, traced, strict=True)
        added = [step_ms(on, *parts) - step_ms(off, *parts) for off, on in pairs]
        mean, error = fmean(added), stdev(added) / len(added) ** 0.5
        print(f"  {name}: {mean:.2f} ± {error:.2f} ms, {mean / usual:.2%} ± {error / usual:.2%}")


if __name__ == "__main__":
    typer.run(ungrouped(main))
