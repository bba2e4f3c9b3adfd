"""`draftwire generate`."""

import json as json_format
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from draftwire import Message, Request
from draftwire_cli import options
from draftwire_cli.asking import Color, ServerOptions, System, ask, traced, with_system
from draftwire_cli.batch import answer_all, fields_of
from draftwire_cli.prompts import read_prompts
from draftwire_cli.request import RequestOptions
from draftwire_cli.terminal import console, is_typed, piped_lines, require_output


def generate(
    prompt: Annotated[
        str | None, Argument(help="What to ask the model. By default, standard input.")
    ] = None,
    *,
    system: System = None,
    prompts: Annotated[
        Path | None, Option(help="Answer each line of this JSON Lines file, as one batch.")
    ] = None,
    output: Annotated[
        Path | None, Option(help="Keep the batch's answers in this file. Run again to resume.")
    ] = None,
    raw: options.Raw = False,
    json: Annotated[bool, Option("--json", help="Print the answer as one JSON object.")] = False,
    color: Color = False,
    asked: RequestOptions,
    server: ServerOptions,
) -> None:
    """Answer a prompt or a file of them, from services started for the purpose or at --address."""
    for is_wrong, cause in (
        (raw and system is not None, "--system needs the chat template, which --raw skips"),
        (prompts and prompt is not None, "give a prompt or --prompts, and not both"),
        (output and not prompts, "--output is for the answers to --prompts"),
    ):
        if is_wrong:
            raise BadParameter(cause)
    template = replace(asked.request(""), return_prompt_token_ids=json or bool(prompts))

    def request_for(content: str | list[Message]) -> Request:
        return replace(
            template, prompt=content if isinstance(content, str) else with_system(content, system)
        )

    if not output:
        require_output()
    if prompts:
        answer_all(read_prompts(prompts, raw=raw), request_for, server, output)
        return
    text = _piped() if prompt is None else prompt
    with server.connected() as client, traced():
        request = request_for(text if raw else [Message("user", text)])
        answer, summary = ask(client, request, shown=not json, color=color)
        if json:
            print(json_format.dumps(fields_of(answer)), flush=True)
        console.print(summary, style="dim")


def _piped() -> str:
    """Without its last line break, which `echo` and editors add."""
    text = "" if is_typed() else "".join(piped_lines()).removesuffix("\n")
    if not text:
        raise BadParameter("there is no prompt: give one, pipe one in, or name a file by --prompts")
    return text
