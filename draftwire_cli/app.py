"""Every command, and one line for every failure."""

import os
import sys
from importlib.metadata import version as version_of
from typing import Annotated

import typer

from draftwire import DraftwireError
from draftwire_cli import vllm
from draftwire_cli.bench.command import bench
from draftwire_cli.chat import chat
from draftwire_cli.generate import generate
from draftwire_cli.groups import ungrouped
from draftwire_cli.help import Sectioned
from draftwire_cli.services import drafter, serve, verifier
from draftwire_cli.terminal import show_error

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 120}

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings=HELP,
)
for command in (serve, chat, generate, verifier, drafter, bench):
    settings = {"auto_envvar_prefix": "DRAFTWIRE", "token_normalize_func": vllm.our_name}
    app.command(cls=Sectioned, context_settings=settings)(ungrouped(command))


@app.callback(invoke_without_command=True)
def about(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Speculative decoding: a faster language model with the same output."""
    if version:
        print(version_of("draftwire"))
        raise typer.Exit


def run() -> int:
    try:
        return app(sys.argv[1:] or ["--help"], prog_name="draftwire", standalone_mode=False) or 0
    except typer.TyperException as error:
        option = getattr(error, "option_name", "")
        advice = vllm.ADVICE.get(option)
        show_error(f"{option} is vLLM's: {advice}" if advice else error.format_message())
        return 2
    except (DraftwireError, OSError, UnicodeEncodeError) as error:  # the last two from output
        show_error(error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the exit would try the same write again
        return 1
