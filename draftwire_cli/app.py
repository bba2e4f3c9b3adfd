"""Every command, and one line for every failure."""

import sys
from importlib.metadata import version as version_of
from typing import Annotated

import typer

from draftwire import DraftwireError
from draftwire_cli.bench.command import bench
from draftwire_cli.generate import generate
from draftwire_cli.groups import ungrouped
from draftwire_cli.services import drafter, serve, verifier
from draftwire_cli.terminal import show_error

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, serve, verifier, drafter, bench):
    app.command(context_settings={"auto_envvar_prefix": "DRAFTWIRE"})(ungrouped(command))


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
        show_error(error.format_message())
        return 2
    except (DraftwireError, OSError, UnicodeEncodeError) as error:  # the last two from output
        show_error(error)
        return 1
