"""The entry point: every command, and one line for every failure."""

import os
import signal
import sys

# Read when these libraries load, here and in our children. They would print beside our errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import typer

from draftwire import DraftwireError
from draftwire_cli.bench.command import bench
from draftwire_cli.generate import generate
from draftwire_cli.options import ungrouped
from draftwire_cli.services import drafter, serve, verifier
from draftwire_cli.terminal import show_error

app = typer.Typer(
    help="Speculative decoding: a faster language model with the same output.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, serve, verifier, drafter, bench):
    app.command(context_settings={"auto_envvar_prefix": "DRAFTWIRE"})(ungrouped(command))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="draftwire", standalone_mode=False))
    except typer.TyperException as error:
        show_error(error.format_message())
        sys.exit(2)
    except DraftwireError as error:
        show_error(error)
        sys.exit(1)
