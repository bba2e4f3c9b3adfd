"""`generate --prompts`: answers a file of prompts together, and keeps what is done."""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from shutil import copymode
from typing import Any

import grpc
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from draftwire import Client, Completion, DraftwireError, Message, Request, RequestError
from draftwire_cli.asking import ServerOptions
from draftwire_cli.prompts import Prompt
from draftwire_cli.terminal import console

FIELDS = ("text", "token_ids", "prompt_token_ids", "finish_reason", "usage")
OPENING = b'{"line": '  # of every record

Record = dict[str, Any]
RequestFor = Callable[[str | list[Message]], Request]
Keep = Callable[[Record], object]


def fields_of(answer: Completion) -> Record:
    whole = asdict(answer)
    return {name: whole[name] for name in FIELDS + ("reasoning",) * bool(answer.reasoning)}


def answer_all(
    prompts: list[Prompt], request_for: RequestFor, server: ServerOptions, output: Path | None
) -> None:
    """A prompt that is refused gets its error in place of an answer, and the others go on."""
    done = _read_done(output, prompts) if output else {}
    rest, refused, tokens = [each for each in prompts if each.line not in done], 0, 0
    if done:
        console.print(
            f"{output} has {len(done)} of the {len(prompts)} answers, which are kept as they are"
        )
    if output and not rest:
        _write(output, done)
        return
    keeping = _saving(output, done) if output else _printing(prompts)
    with (
        keeping as keep,
        server.connected() as client,
        ThreadPool(server.pair.target.max_batch) as pool,
    ):
        start = time.perf_counter()
        with _bar(is_shown=console.is_terminal and bool(output or not sys.stdout.isatty())) as bar:
            answering = pool.imap_unordered(partial(_answer, client, request_for), rest)
            for record in bar.track(answering, len(rest)):
                keep(record)
                refused += "error" in record
                tokens += len(record.get("token_ids", ()))
        rate = tokens / (time.perf_counter() - start)
        console.print(
            f"{len(rest) - refused} answers, {tokens} tokens, {rate:.1f} tokens/s", style="dim"
        )
    if refused:
        raise DraftwireError(f'{refused} of the prompts failed: their lines have an "error"')


def _bar(*, is_shown: bool) -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown
    )


def _answer(client: Client, request_for: RequestFor, prompt: Prompt) -> Record:
    record = {"line": prompt.line, "input": prompt.record}
    try:
        return record | fields_of(client.generate(request_for(prompt.content)))
    except RequestError as error:
        is_its_own = error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.INTERNAL)
        if not (is_its_own or "larger than max" in str(error)):
            raise
        return record | {"error": str(error)}


@contextmanager
def _printing(prompts: list[Prompt]) -> Iterator[Keep]:
    """In order. If the batch is cut short, the answers behind a missing one are printed too."""
    due, early = deque(each.line for each in prompts), dict[int, Record]()

    def keep(record: Record) -> None:
        early[record["line"]] = record
        while due and due[0] in early:
            print(json.dumps(early.pop(due.popleft())), flush=True)

    try:
        yield keep
    finally:
        for line in sorted(early):
            print(json.dumps(early[line]), flush=True)


@contextmanager
def _saving(path: Path, done: dict[int, Record]) -> Iterator[Keep]:
    """Each answer is added as it ends, so that even a kill loses none. The file is sorted last."""
    _write(path, done)
    try:
        with path.open("a", encoding="ascii") as file:

            def keep(record: Record) -> None:
                done[record["line"]] = record
                print(json.dumps(record), file=file, flush=True)

            yield keep
    finally:
        _write(path, done)


def _write(path: Path, done: dict[int, Record]) -> None:
    path = path.resolve()
    new = path.with_name(f".{path.name}.new")
    try:
        path.touch()
        with new.open("w", encoding="ascii") as file:
            file.writelines(f"{json.dumps(done[line])}\n" for line in sorted(done))
            file.flush()
            os.fsync(file)
        copymode(path, new)
        new.replace(path)
    except OSError as error:
        raise DraftwireError(f"cannot write {path}: {error.strerror}") from None


def _read_done(path: Path, prompts: list[Prompt]) -> dict[int, Record]:
    """Raises if the file holds anything but answers to these prompts: it will be rewritten."""
    if not path.exists():
        return {}
    if not path.is_file():
        raise DraftwireError(f"--output {path} must be an ordinary file")
    inputs, done = {each.line: json.dumps(each.record) for each in prompts}, {}
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            record = json.loads(text)
            # A prompt that failed may have been mended since.
            asked, own = json.dumps(record["input"]), inputs.get(record["line"])
            if asked != own and "error" not in record:
                raise KeyError(record["line"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            is_cut = isinstance(error, ValueError) and not line.endswith(b"\n")
            if is_cut and OPENING.startswith(line[: len(OPENING)]):  # by a kill, or a full disk
                break
            raise DraftwireError(
                f"{path}, line {number}: this is no answer to these prompts; name another --output"
            ) from None
        if "error" not in record:
            done[record["line"]] = record
    return done
