"""Runs the systems in turn on each wave of requests, round after round."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain, product
from multiprocessing.pool import ThreadPool

from draftwire import DraftwireError
from draftwire_cli.bench.figures import Figures, Rounds, summarise
from draftwire_cli.bench.systems import Answer, System
from draftwire_cli.bench.traffic import ONE_AT_A_TIME, Pace, Traffic
from draftwire_cli.launcher import Services
from draftwire_cli.prompts import Prompt
from draftwire_cli.terminal import console, printable, show_error
from draftwire_cli.timing import Timing

MOST_AT_ONCE = 1024

Conversation = list[Answer]  # one for each turn
Played = list[list[list[Conversation]]]  # one system's, by round and wave
Ask = Callable[[Prompt, Conversation], None]  # adds the next turn's answer


def measure(
    systems: dict[str, System],
    traffic: Traffic,
    services: Collection[Services],
    *,
    rounds: int,
    pace: Pace = ONE_AT_A_TIME,
) -> Iterator[list[Figures]]:
    """Gives the figures so far after each round, by turn and system.

    A system that fails is named and left out. If it is the first, or one of `services` ends, the
    run fails: without its drafter, a verifier would go on plainly under the same name.
    """
    waves = traffic.waves(pace)
    results: dict[str, Played] = {name: [] for name in systems}
    ours = next(iter(results.values()))

    @contextmanager
    def running(name: str) -> Iterator[System]:
        try:
            yield systems[name]
        except DraftwireError as error:
            if results.pop(name) is ours:
                raise
            show_error(f"{name} is left out: {error}")
        finally:
            for each in services:
                each.check()

    for name in systems:
        with running(name) as system:
            system(traffic.warm_up())
    with ThreadPool(min(MOST_AT_ONCE, len(waves[0]))) as pool:
        for round_ in range(rounds):
            order, marker, asks = deque(results), traffic.new_marker(), {}
            order.rotate(-round_)  # so that no system always has the same place
            for name in order:
                results[name].append([])
                with running(name) as system:
                    asks[name] = _start_round(system, traffic, marker)
            for (index, wave), name in product(enumerate(waves, 1), order):
                if name in results:
                    with running(name):
                        played = _play(pool, asks[name], wave, pace, round_)
                        results[name][-1].append(played)
                        place = f"round {round_ + 1}/{rounds}, wave {index}/{len(waves)}"
                        console.print(printable(f"{pace}, {place}, {name}: {_progress(played)}"))
            yield [*_figures(results, waves, pace)]


def _start_round(system: System, traffic: Traffic, marker: str) -> Ask:
    """A salt for each system and round keeps what it caches or remembers from all the others."""
    salt = secrets.token_hex()
    if primer := traffic.primer(marker, salt):
        system(primer)
    return lambda prompt, answers: answers.append(
        system(traffic.request(prompt, answers, marker, salt))
    )


def _play(
    pool: ThreadPool, ask: Ask, wave: list[Prompt], pace: Pace, round_: int
) -> list[Conversation]:
    """A wave goes turn by turn. At a rate, each conversation goes on by itself once it starts."""
    played: list[Conversation] = [[] for _ in wave]
    pairs, begin = [*zip(wave, played, strict=True)], time.monotonic()

    def converse(pair: tuple[Prompt, Conversation], start: float) -> None:
        time.sleep(max(0, begin + start - time.monotonic()))
        for _ in range(pair[0].turns):
            ask(*pair)

    if pace.rate:
        pool.starmap(converse, zip(pairs, pace.starts(len(wave), round_), strict=True), 1)
    while unfinished := [(prompt, done) for prompt, done in pairs if len(done) < prompt.turns]:
        pool.starmap(ask, unfinished, 1)
    return played


def _figures(
    results: dict[str, Played], waves: list[list[Prompt]], pace: Pace
) -> Iterator[Figures]:
    prompts = [each for wave in waves for each in wave]
    for turn in range(max(each.turns for each in prompts)):
        groups = [each.group for each in prompts if turn < each.turns]
        rounds = {name: _of_turn(played, turn) for name, played in results.items()}
        ours = next(iter(rounds.values()))
        for name, own in rounds.items():
            all_turns = [[*chain.from_iterable(waves)] for waves in results[name]]
            yield summarise(name, own, ours, groups, pace, turn + 1, all_turns)


def _of_turn(played: Played, turn: int) -> Rounds:
    return [
        [answers for wave in waves if (answers := [e[turn] for e in wave if turn < len(e)])]
        for waves in played
    ]


def _progress(played: list[Conversation]) -> str:
    rate = sum((each.watch.timing() for own in played for each in own), Timing()).decode_rate
    return f"{rate:.2f} tokens/s for a request" if rate else "one step"
