"""What a benchmark compares, and our own two ways of decoding."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from draftwire import Client, Completion, Request, Usage
from draftwire_cli.timing import Stopwatch, Timing


@dataclass(frozen=True)
class Answer:
    tokens: tuple[int, ...]
    timing: Timing
    usage: Usage | None = None


# Answers a request whose prompt is token ids, so that every system sees the same ones.
System = Callable[[Request], Answer]


def draftwire_system(client: Client, *, plain: bool) -> System:
    def answer(request: Request) -> Answer:
        chunks, stopwatch = [], Stopwatch()
        for chunk in client.stream(replace(request, plain=plain)):
            stopwatch.arrived(len(chunk.token_ids))
            chunks.append(chunk)
        completion = Completion.join(chunks)
        return Answer(completion.token_ids, stopwatch.timing(), completion.usage)

    return answer
