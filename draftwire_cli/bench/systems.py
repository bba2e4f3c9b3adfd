"""What a benchmark compares, and our own two ways of decoding."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from draftwire import Client, Completion, Profile, Request, Usage
from draftwire_cli.timing import Stopwatch

OURS = {"Draftwire": False, "Draftwire, plain": True}


@dataclass(frozen=True)
class Answer:
    output: tuple[int, ...] | str  # text, from a system that gives no token ids
    watch: Stopwatch
    text: str = ""
    usage: Usage = field(default_factory=Usage)
    profile: Profile | None = None
    is_prefill_timed: bool = True


# Answers a request whose prompt is token ids, so that every system sees the same ones.
System = Callable[[Request], Answer]


def draftwire_system(client: Client, *, plain: bool = False) -> System:
    def answer(request: Request) -> Answer:
        chunks, watch = [], Stopwatch()
        for chunk in client.stream(replace(request, plain=plain, profile=True)):
            watch.arrived(len(chunk.token_ids))
            chunks.append(chunk)
        whole = Completion.join(chunks)
        return Answer(whole.token_ids, watch, whole.text, whole.usage, whole.profile)

    return answer


def our_systems(client: Client) -> dict[str, System]:
    return {name: draftwire_system(client, plain=plain) for name, plain in OURS.items()}
