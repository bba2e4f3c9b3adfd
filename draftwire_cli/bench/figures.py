"""Turns one system's answers into its figures. These are also the fields of the JSON."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean, median

import numpy as np

from draftwire import Profile, Usage
from draftwire_cli.bench.systems import Answer
from draftwire_cli.bench.traffic import ONE_AT_A_TIME, Pace
from draftwire_cli.timing import Timing, together

Rounds = list[list[list[Answer]]]  # one system's answers, by round and wave

PHASES = "draft", "wire", "forward", "verify"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Rates are tokens a second, and medians of the rounds. None stands for not measured."""

    system: str
    concurrency: int | None  # one of this and the next is set
    rate: float | None  # requests a second
    turn: int
    decode_rate: float | None
    decode_rates: list[float]  # by round
    overall_rate: float | None  # with prefill counted in the time
    overall_rates: list[float]
    prefill_rate: float | None
    cached_tokens: int  # of all the prompts; with any, the prefill is not comparable
    first_token_ms: float | None  # the p50
    first_token_p99_ms: float | None
    token_p50_ms: float | None  # of the answers' mean times for a token after the first
    token_p99_ms: float | None
    token_p50s_ms: list[float]  # by round
    in_flight: float  # the mean number of requests that were being answered
    gap_p50_ms: float | None
    gap_p99_ms: float | None
    answers: int
    same_answers: int  # as the first system's
    acceptance_length: float | None
    acceptance_by_position: list[float]  # the share of drafted steps that got so deep
    acceptance_by_group: dict[str, float]
    drafted_share: float | None  # of the steps after the first
    hit_rate: float | None  # the share of those steps whose tree was drafted ahead
    step_ms: dict[str, float]  # by phase

    @property
    def compared_rates(self) -> list[float]:
        """In a batch, prefill and decoding mix, and only the whole is fair to every scheduler.

        At a rate of arrivals, all that keep up give the same tokens in about the same time.
        """
        if self.rate:
            return [1000 / each for each in self.token_p50s_ms]
        return self.decode_rates if self.concurrency == 1 else self.overall_rates

    @property
    def compared(self) -> str:
        if self.rate:
            return "the median answer's tokens/s"
        return "decode tokens/s" if self.concurrency == 1 else "tokens/s with prefill included"

    @property
    def title(self) -> str:
        """The same for the systems that are compared with each other."""
        return f"{Pace(self.concurrency, self.rate)}{f', turn {self.turn}' * (self.turn > 1)}"


def summarise(
    system: str,
    rounds: Rounds,
    ours: Rounds,
    groups: list[str],
    pace: Pace = ONE_AT_A_TIME,
    turn: int = 1,
    all_turns: Rounds | None = None,
) -> Figures:
    """`groups` has the group of each answer in a round. At a rate, all turns make up the load."""
    answers = _flat(rounds)
    in_flight = fmean(fmean(map(len, each)) for each in rounds)
    if pace.rate:  # each answer is then timed alone
        in_flight = fmean(_in_flight(_flat([each])) for each in all_turns or rounds)
        rounds = [[[each] for each in _flat([own])] for own in rounds]
    timings = [sum((together([a.watch for a in wave]) for wave in r), Timing()) for r in rounds]
    rates = [each.decode_rate for each in timings if each.decode_rate]
    is_whole = answers[0].is_prefill_timed
    overall = [
        tokens / (t.prefill_seconds + t.decode_seconds)
        for own, t in zip(rounds, timings, strict=True)
        if is_whole and (tokens := sum(each.watch.tokens for each in _flat([own])))
    ]
    first_tokens = [1000 * each.watch.timing().prefill_seconds for each in answers if is_whole]
    by_round = [_token_times(_flat([each])) for each in rounds]
    gaps = [1000 * gap for each in answers for gap in each.watch.gaps()]
    by_group = defaultdict[str, Usage](Usage)
    for group, answer in zip(cycle(groups), answers):
        by_group[group] += answer.usage
    usage = sum(by_group.values(), Usage())
    profile = sum((each.profile for each in answers if each.profile), Profile())
    steps = sum(each.usage.steps - 1 for each in answers if each.profile)
    prefill = usage.prompt_tokens / len(rounds) / median(each.prefill_seconds for each in timings)
    return Figures(
        system=system,
        concurrency=pace.concurrency,
        rate=pace.rate,
        turn=turn,
        decode_rate=median(rates) if rates else None,
        decode_rates=rates,
        overall_rate=median(overall) if overall else None,
        overall_rates=overall,
        prefill_rate=prefill if prefill and pace == ONE_AT_A_TIME else None,
        cached_tokens=usage.cached_tokens,
        first_token_ms=_percentile(first_tokens, 50),
        first_token_p99_ms=_percentile(first_tokens, 99),
        token_p50_ms=_percentile(_token_times(answers), 50),
        token_p99_ms=_percentile(_token_times(answers), 99),
        token_p50s_ms=[median(each) for each in by_round if each],
        in_flight=in_flight,
        gap_p50_ms=_percentile(gaps, 50),
        gap_p99_ms=_percentile(gaps, 99),
        answers=len(answers),
        same_answers=sum(
            theirs.output in (our.output, our.text)
            for theirs, our in zip(answers, _flat(ours), strict=True)
        ),
        acceptance_length=usage.acceptance_length,
        acceptance_by_position=[each / usage.drafted_steps for each in profile.accepted_by_depth],
        acceptance_by_group={
            group: each.acceptance_length
            for group, each in by_group.items()
            if each.acceptance_length
        },
        drafted_share=usage.drafted_steps / steps if steps else None,
        hit_rate=profile.early_steps / steps if steps else None,
        step_ms={
            phase: 1000 * getattr(profile, f"{phase}_seconds") / steps for phase in PHASES if steps
        },
    )


def _token_times(answers: list[Answer]) -> list[float]:
    return [1000 / rate for each in answers if (rate := each.watch.timing().decode_rate)]


def _in_flight(answers: list[Answer]) -> float:
    starts, ends = zip(*((e.watch.start, e.watch.arrivals[-1][0]) for e in answers), strict=True)
    return float((sum(ends) - sum(starts)) / (max(ends) - min(starts)))


def _percentile(values: list[float], share: int) -> float | None:
    return float(np.percentile(values, share)) if values else None


def _flat(rounds: Rounds) -> list[Answer]:
    return [answer for waves in rounds for wave in waves for answer in wave]
