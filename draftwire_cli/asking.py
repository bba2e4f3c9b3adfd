"""What `generate` and `chat` share: a verifier to ask, and showing its answer as it comes."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

import grpc
from opentelemetry.trace import SpanKind, format_trace_id
from typer import Option, style

from draftwire import Chunk, Client, Completion, Message, Request, RequestError
from draftwire_cli import options
from draftwire_cli.access import ApiKeyOptions, DiallingOptions
from draftwire_cli.terminal import console, launch_with_progress, printable
from draftwire_cli.timing import Stopwatch, Timing

Color = Annotated[bool, Option("--color", help="Show tokens from the draft in green.")]
System = Annotated[str | None, Option(help="A system prompt.")]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    address: Annotated[
        str | None, Option(help="Ask the verifier at HOST:PORT, and start no services.")
    ] = None
    api_key: ApiKeyOptions
    dialling: DiallingOptions
    pair: options.PairOptions

    @contextmanager
    def connected(self) -> Iterator[Client]:
        usual = options.DEFAULT_PAIR  # but for --max-batch, which also paces a batch of prompts
        usual = replace(usual, target=replace(usual.target, max_batch=self.pair.target.max_batch))
        if self.address and self.pair != usual:
            console.print(f"the model and tree options are ignored: {self.address} has its own")
        key, tls = (
            (self.api_key.secret(), self.dialling.settings()) if self.address else (None, None)
        )
        with ExitStack() as stack:
            address = self.address or stack.enter_context(launch_with_progress(self.pair)).address
            try:
                yield stack.enter_context(
                    Client(address, api_key=key.text if key else None, tls=tls)
                )
            except RequestError as error:
                if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                raise RequestError(f"the verifier at {address}: {error}", error.code) from None


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """A conversation that starts with a system prompt keeps its own."""
    has_one = bool(messages) and messages[0].role == "system"
    return messages if system is None or has_one else [Message("system", system), *messages]


def ask(
    client: Client, request: Request, *, shown: bool = True, color: bool = False
) -> tuple[Completion, str]:
    """Gives the answer, and a line on how it went."""
    chunks, stopwatch = list[Chunk](), Stopwatch()
    try:
        for chunk in client.stream(request):
            stopwatch.arrived(len(chunk.token_ids))
            chunks.append(chunk)
            if shown:
                print(printable(chunk.reasoning), end="", file=sys.stderr, flush=True)
                text = printable(chunk.text) if sys.stdout.isatty() else chunk.text
                print(
                    style(text, fg="green") if color and chunk.from_draft else text,
                    end="",
                    flush=True,
                )
    finally:
        if chunks and shown:
            print(flush=True)
    answer = Completion.join(chunks)
    return answer, _summary(answer, stopwatch.timing())


@contextmanager
def traced() -> Iterator[None]:
    from draftwire.telemetry.providers import Telemetry  # slow to import, for other commands

    with closing(Telemetry("client")) as telemetry:
        if not telemetry.exports_traces:  # a span that is not sampled would silence the verifier's
            yield
            return
        with telemetry.tracer.start_as_current_span(
            "generate", kind=SpanKind.CLIENT, record_exception=False, set_status_on_exception=False
        ) as span:
            console.print(f"trace {format_trace_id(span.get_span_context().trace_id)}", style="dim")
            yield


def _summary(completion: Completion, timing: Timing) -> str:
    count, length = completion.usage.completion_tokens, completion.usage.acceptance_length
    parts = [f"{count} token{'s' * (count != 1)}", f"first after {timing.prefill_seconds:.1f} s"]
    if timing.decode_rate:
        parts.append(f"{timing.decode_rate:.1f} tokens/s")
    parts.append(f"acceptance length {length:.2f}" if length else "no drafted steps")
    return ", ".join(parts)
