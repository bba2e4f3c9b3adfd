"""A reply that is not streamed. Its logprobs, nearly all of a large one, are held as JSON text."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import StringIO

from aiohttp import web

from draftwire.errors import RequestError
from draftwire.protocol.generation import Chunk, Completion
from draftwire.protocol.tools import ToolCall
from verifier_svc.api.http.replies import Json, Reply

PIECE = 1 << 18  # bytes in one write


@dataclass
class _Choice:
    text: StringIO = field(default_factory=StringIO)
    reasoning: StringIO = field(default_factory=StringIO)
    calls: list[ToolCall] = field(default_factory=list)
    columns: dict[str, bytearray | None] = field(default_factory=dict)  # of its logprobs
    answer: Completion | None = None


class WholeBody:
    def __init__(self, reply: Reply, most_bytes: int) -> None:
        self._reply, self._most_bytes, self._bytes = reply, most_bytes, 0
        self._choices = defaultdict[int, _Choice](_Choice)

    async def add(self, chunk: Chunk) -> None:
        choice = self._choices[chunk.sample_index]
        self._bytes += choice.text.write(chunk.text) + choice.reasoning.write(chunk.reasoning)
        choice.calls += chunk.tool_calls
        if chunk.prompt_logprobs:  # these may take seconds
            await asyncio.to_thread(self._add_logprobs, choice, chunk)
        else:
            self._add_logprobs(choice, chunk)
        if self._bytes > self._most_bytes:
            raise RequestError(
                f"the reply has passed {self._most_bytes} bytes (--max-response-bytes): stream it,"
                " or ask for fewer answers, tokens or logprobs"
            )
        if chunk.finish_reason:
            texts = choice.text.getvalue(), choice.reasoning.getvalue()
            last = replace(chunk, logprobs=(), prompt_logprobs=(), tool_calls=tuple(choice.calls))
            choice.answer = Completion.join([replace(last, text=texts[0], reasoning=texts[1])])

    async def send(self, request: web.Request) -> web.StreamResponse:
        pieces = await asyncio.to_thread(list, self._pieces())
        response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
        response.content_length, unsent = sum(map(len, pieces)), bytearray()
        with suppress(ConnectionError):  # the client has gone
            await response.prepare(request)
            for piece in pieces:
                for start in range(0, len(piece), PIECE):
                    unsent += piece[start : start + PIECE]
                    if len(unsent) >= PIECE:
                        await response.write(bytes(unsent))
                        unsent.clear()
            await response.write_eof(bytes(unsent))
        return response

    def _add_logprobs(self, choice: _Choice, chunk: Chunk) -> None:
        for name, values in (self._reply.logprobs(chunk) or {}).items():
            column = choice.columns.setdefault(name, None if values is None else bytearray())
            if column is not None:
                for value in values:
                    column += (text := f"{', ' * bool(column)}{json.dumps(value)}".encode())
                    self._bytes += len(text)

    def _pieces(self) -> Iterator[bytes | bytearray]:
        choices = [self._choices[index] for index in sorted(self._choices)]
        head = self._reply.whole([each.answer for each in choices if each.answer])
        bare = head.pop("choices")
        yield _opening(head, "choices") + b"["
        for index, (fields, choice) in enumerate(zip(bare, choices, strict=True)):
            yield b", " * bool(index) + _opening(fields, "logprobs")
            for at, (name, column) in enumerate(choice.columns.items()):
                yield f'{", " if at else "{"}"{name}": '.encode()
                yield from (b"null",) if column is None else (b"[", column, b"]")
            yield b"}}" if choice.columns else b"null}"
        yield b"]}"


def _opening(fields: Json, last: str) -> bytes:
    """An object, up to the value of one more field."""
    return f'{json.dumps(fields)[:-1]}, "{last}": '.encode()
