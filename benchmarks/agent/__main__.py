"""`python -m benchmarks.agent required` or `loop`."""

from typing import Annotated

import typer

from benchmarks.agent.loop import time_loop
from benchmarks.agent.required import required_calls
from draftwire import Client
from draftwire_cli.groups import ungrouped
from draftwire_cli.options import PairOptions
from draftwire_cli.terminal import launch_with_progress


def required(*, samples: int = 5, max_tokens: int = 256, pair: PairOptions) -> None:
    """Ask for required calls under ten schemas, and validate them."""
    with launch_with_progress(pair) as services, Client(services.address) as client:
        required_calls(client, samples=samples, max_tokens=max_tokens)


def loop(
    *, rounds: Annotated[int, typer.Option(min=1)] = 3, strict: bool = False, pair: PairOptions
) -> None:
    """Time an agent's loop against plain decoding."""
    with launch_with_progress(pair) as services, Client(services.address) as client:
        time_loop(client, rounds=rounds, strict=strict)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    for command in (required, loop):
        app.command()(ungrouped(command))
    app()
