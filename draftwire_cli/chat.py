"""`draftwire chat`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

import grpc
from typer import Context

from draftwire import DraftwireError, Message, RequestError
from draftwire_cli import options
from draftwire_cli.asking import Color, ServerOptions, System, ask, with_system
from draftwire_cli.request import RequestOptions
from draftwire_cli.terminal import (
    console,
    is_typed,
    piped_lines,
    printable,
    require_output,
    show_error,
)

PROMPT, CLEAR = "> ", "/clear"


def chat(
    name: options.ModelArgument = None,
    *,
    context: Context,
    system: System = None,
    color: Color = False,
    asked: RequestOptions,
    server: ServerOptions,
) -> None:
    """Hold a conversation, with services started for the purpose or at --address."""
    require_output()
    server = replace(server, pair=replace(server.pair, model=options.model_named(name, context)))
    template, history = asked.request(""), list[Message]()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unlike Ctrl-C
    with server.connected() as client:
        model = client.model_info()
        if not model.has_chat_template:
            raise DraftwireError(f"{model.name} has no chat template: use generate --raw")
        if is_typed():
            keys = f"Ctrl-C stops an answer, {CLEAR} starts anew, and Ctrl-D leaves."
            console.print(f"This is {printable(model.name)}. {keys}", style="dim")
        for line in filter(str.strip, _typed() if is_typed() else piped_lines()):
            if line.strip() == CLEAR:
                history.clear()
                continue
            messages = [*history, Message("user", line.removesuffix("\n"))]
            try:
                request = replace(template, prompt=with_system(messages, system))
                answer, summary = ask(client, request, color=color)
            except KeyboardInterrupt:
                if not is_typed():
                    raise
                console.print("stopped, and left out of the conversation", style="dim")
            except RequestError as error:
                if not is_typed() or error.code != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                show_error(error)
            else:
                history = [*messages, answer.message]
                console.print(summary, style="dim")


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # which gives `input` editing keys and a history
    while True:
        try:
            if not sys.stdout.isatty():
                console.print(PROMPT, end="")
            line = input(PROMPT * sys.stdout.isatty())
        except KeyboardInterrupt:  # it clears the line, as in a shell
            console.print()
        except EOFError:
            console.print()
            return
        else:
            yield line
