"""`draftwire generate`."""

import json as json_format
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from typing import Annotated

import grpc
from opentelemetry.trace import SpanKind, format_trace_id
from typer import Argument, Option, style

from draftwire import Chunk, Client, Completion, Message, RequestError
from draftwire_cli import options
from draftwire_cli.access import ApiKeyOptions, DiallingOptions
from draftwire_cli.request import RequestOptions
from draftwire_cli.terminal import console, launch_with_progress, printable
from draftwire_cli.timing import Stopwatch, Timing

JSON_FIELDS = ("text", "token_ids", "prompt_token_ids", "finish_reason", "usage")


def generate(
    prompt: Annotated[str, Argument(help="What to ask the model.")],
    *,
    address: Annotated[
        str | None, Option(help="Ask the verifier at HOST:PORT, and start no services.")
    ] = None,
    api_key: ApiKeyOptions,
    dialling: DiallingOptions,
    asked: RequestOptions,
    raw: options.Raw = False,
    json: Annotated[bool, Option("--json", help="Print the answer as one JSON object.")] = False,
    color: Annotated[bool, Option("--color", help="Show tokens from the draft in green.")] = False,
    pair: options.PairOptions,
) -> None:
    """Stream an answer, from services started for the purpose unless --address is given."""
    request = asked.request(prompt if raw else [Message("user", prompt)])
    request = replace(request, return_prompt_token_ids=json)
    if address and pair != options.DEFAULT_PAIR:
        console.print(f"the model and tree options are ignored: {address} has its own")
    chunks: list[Chunk] = []
    with ExitStack() as stack:
        key, tls = (api_key.secret(), dialling.settings()) if address else (None, None)
        address = address or stack.enter_context(launch_with_progress(pair)).address
        stack.enter_context(_traced())
        client = stack.enter_context(Client(address, api_key=key.text if key else None, tls=tls))
        stopwatch = Stopwatch()
        try:
            for chunk in client.stream(request):
                stopwatch.arrived(len(chunk.token_ids))
                chunks.append(chunk)
                if not json:
                    print(printable(chunk.reasoning), end="", file=sys.stderr, flush=True)
                    _show(chunk.text, green=color and chunk.from_draft)
        except RequestError as error:
            if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise
            raise RequestError(f"the verifier at {address}: {error}", error.code) from None
        finally:
            if chunks and not json:
                print(flush=True)
        completion = Completion.join(chunks)
        if json:
            whole = asdict(completion)
            names = JSON_FIELDS + ("reasoning",) * bool(completion.reasoning)
            print(json_format.dumps({name: whole[name] for name in names}), flush=True)
        console.print(_summary(completion, stopwatch.timing()), style="dim")


@contextmanager
def _traced() -> Iterator[None]:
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


def _show(text: str, *, green: bool) -> None:
    if sys.stdout.isatty():
        text = printable(text)
    print(style(text, fg="green") if green else text, end="", flush=True)


def _summary(completion: Completion, timing: Timing) -> str:
    count, length = completion.usage.completion_tokens, completion.usage.acceptance_length
    parts = [f"{count} token{'s' * (count != 1)}", f"first after {timing.prefill_seconds:.1f} s"]
    if timing.decode_rate:
        parts.append(f"{timing.decode_rate:.1f} tokens/s")
    parts.append(f"acceptance length {length:.2f}" if length else "no drafted steps")
    return ", ".join(parts)
