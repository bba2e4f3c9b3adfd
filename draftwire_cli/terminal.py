"""What the commands show on standard error, and how outside text is made safe for a terminal."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from draftwire.errors import DraftwireError
from draftwire.serving.service import Status
from draftwire_cli.launcher import Services, launch
from draftwire_cli.options import PairOptions
from draftwire_cli.process import Settings, role_of

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey, or reorder its text by."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def require_output() -> None:
    if sys.stdout is None:
        raise DraftwireError("standard output is closed, so the answer would be lost")


def is_typed() -> bool:
    return os.isatty(0)


def piped_lines() -> Iterator[str]:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as piped:
            yield from piped
    except UnicodeDecodeError:
        raise DraftwireError("standard input is not UTF-8") from None


def show_error(error: object) -> None:
    print(f"draftwire: {printable(' '.join(str(error).split()))}", file=sys.stderr, flush=True)


@contextmanager
def launch_with_progress(pair: PairOptions) -> Iterator[Services]:
    """Starts private services. Each gets a live line, or a line a stage without a terminal."""
    verifier, drafter = pair.verifier(), pair.drafter()
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    lines: dict[str, TaskID] = {}
    stages, choices = set[str](), list[str]()

    def show(settings: Settings, status: Status) -> None:
        if status.method:
            choices.append(printable(status.text))  # moot if the target then fails to load
            return
        role = role_of(settings)
        label = f"{role} {printable(settings.name)}"
        if role not in lines:
            lines[role] = progress.add_task("", total=1)
        progress.update(lines[role], description=f"{label}: {status.text}", completed=status.ready)
        stage = f"{label}: {status.text.partition(',')[0]}"
        if progress.disable and stage not in stages:
            stages.add(stage)
            console.print(stage)

    with ExitStack() as stack:
        with progress:
            services = stack.enter_context(
                launch(verifier, drafter, in_process=pair.in_process, show=show)
            )
        for each in choices:
            console.print(each)
        yield services
