"""Times the first token of a chat's second turn, with the prefix cache on and off."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import typer

from draftwire import Client, Completion, Message, Request, Sampling
from draftwire.weights.checkpoint import Checkpoint
from draftwire_cli.groups import ungrouped
from draftwire_cli.options import PairOptions
from draftwire_cli.terminal import launch_with_progress

TEXT = Path(__file__).parents[1] / "LICENSE"
FOLLOW_UP = Message("user", "Who may use the work, and on what conditions?")


def timed(client: Client, messages: list[Message], salt: str) -> tuple[float, Completion]:
    """The seconds to the first token, and the answer."""
    request = Request(messages, max_tokens=32, sampling=Sampling(temperature=0), cache_salt=salt)
    start, stream = time.perf_counter(), client.stream(request)
    first = next(stream)
    return time.perf_counter() - start, Completion.join([first, *stream])


def main(*, tokens: int = 1000, rounds: int = 3, pair: PairOptions) -> None:
    tokenizer = Checkpoint(pair.model, pair.target.revision).tokenizer
    text = tokenizer.decode(tokenizer.encode(TEXT.read_text(), add_special_tokens=False)[:tokens])
    chat = [Message("user", f"Summarise this licence.\n\n{text}")]
    seconds: dict[bool, list[float]] = {True: [], False: []}
    with ExitStack() as stack:
        clients = {}
        for cached in seconds:
            options = replace(pair, target=replace(pair.target, prefix_cache=cached))
            address = stack.enter_context(launch_with_progress(options)).address
            clients[cached] = stack.enter_context(Client(address))
        for salt in map(str, range(rounds)):  # so that no round finds another's pages
            _, first = timed(clients[True], chat, salt)
            turns, answers = [*chat, Message("assistant", first.text), FOLLOW_UP], set()
            for cached, client in clients.items():
                wait, answer = timed(client, turns, salt)
                seconds[cached].append(wait)
                answers.add(answer.token_ids)
                usage = answer.usage
                print(f"{wait:.2f} s with {usage.cached_tokens} of {usage.prompt_tokens} cached")
            if len(answers) > 1:
                raise SystemExit("the cache changed the answer")
    on, off = median(seconds[True]), median(seconds[False])
    print(f"medians: {on:.2f} s with the cache, {off:.2f} s without, {off / on:.1f}x sooner")


if __name__ == "__main__":
    typer.run(ungrouped(main))
