"""Times an agent's loop with speculation and without, in turns."""

import time
from dataclasses import dataclass, field, replace
from statistics import median

from benchmarks.agent.shop import QUESTIONS, SYSTEM, TOOLS, run
from draftwire import Client, Completion, Message, Request, Sampling, Usage

MOST_TURNS = 4  # of the model, for one question
TEMPLATE = Request("", max_tokens=128, sampling=Sampling(temperature=0), tools=TOOLS)


@dataclass
class Shift:
    """One pass over the questions, which share the cache of their system prompt."""

    seconds: float = 0.0
    waiting_seconds: float = 0.0  # for first tokens
    usage: Usage = field(default_factory=Usage)
    answers: list[tuple[int, ...]] = field(default_factory=list)
    calls: int = 0

    def converse(self, client: Client, template: Request, question: str) -> None:
        messages = [Message("system", SYSTEM), Message("user", question)]
        for _ in range(MOST_TURNS):
            answer = self._ask(client, replace(template, prompt=messages))
            if not answer.tool_calls:
                return
            results = [Message("tool", run(e), tool_call_id=e.id) for e in answer.tool_calls]
            messages = [*messages, answer.message, *results]

    def _ask(self, client: Client, request: Request) -> Completion:
        start, stream = time.perf_counter(), client.stream(request)
        first = next(stream)
        self.waiting_seconds += time.perf_counter() - start
        answer = Completion.join([first, *stream])
        self.seconds += time.perf_counter() - start
        self.usage += answer.usage
        self.answers.append(answer.token_ids)
        self.calls += len(answer.tool_calls)
        return answer


def time_loop(client: Client, *, rounds: int, strict: bool) -> None:
    """Each shift has a salt of its own, so it starts with no cache and no remembered answer."""
    template = replace(TEMPLATE, tools=[replace(each, strict=strict) for each in TOOLS])
    client.generate(Request("Hello", max_tokens=32, ignore_eos=True))  # the planner's first timings
    whole, decoding = [], []
    for number in range(rounds):
        plain, drafted = Shift(), Shift()
        for question in QUESTIONS:
            for shift in (plain, drafted):
                salt = f"{number} {strict} {shift is plain}"
                own = replace(template, plain=shift is plain, cache_salt=salt)
                shift.converse(client, own, question)
        if plain.answers != drafted.answers:
            raise SystemExit("speculation changed an answer")
        whole.append(plain.seconds / drafted.seconds)
        decoding.append(_decoding(plain) / _decoding(drafted))
        for name, shift in (("plain", plain), ("speculative", drafted)):
            print(f"{name}: {_describe(shift)}", flush=True)
    print(f"speed-up {median(whole):.2f}, and {median(decoding):.2f} after the first tokens")


def _decoding(shift: Shift) -> float:
    return shift.seconds - shift.waiting_seconds


def _describe(shift: Shift) -> str:
    usage = shift.usage
    return (
        f"{shift.seconds:.1f} s, {shift.waiting_seconds:.1f} s of them before first tokens;"
        f" {len(shift.answers)} requests, {shift.calls} calls,"
        f" {usage.prompt_tokens - usage.cached_tokens} prompt tokens computed,"
        f" {usage.completion_tokens} tokens in {usage.steps} steps, {usage.drafted_steps} drafted;"
        f" acceptance length {usage.acceptance_length or 0:.2f}"
    )
