"""Turns one system's answers into its figures. These are also the fields of the JSON."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle
from statistics import median

import numpy as np

from draftwire import Profile, Usage
from draftwire_cli.bench.systems import Answer
from draftwire_cli.timing import Timing, together

Rounds = list[list[list[Answer]]]  # one system's answers, by round and wave

PHASES = "draft", "wire", "forward", "verify"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Rates are tokens a second, and medians of the rounds. None stands for not measured."""

    system: str
    concurrency: int
    decode_rate: float | None
    decode_rates: list[float]  # by round
    overall_rate: float | None  # with prefill counted in the time
    overall_rates: list[float]
    prefill_rate: float | None
    cached_tokens: int  # of all the prompts; with any, the prefill is not comparable
    first_token_ms: float | None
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
        """In a batch, prefill and decoding mix, and only the whole is fair to every scheduler."""
        return self.decode_rates if self.concurrency == 1 else self.overall_rates


def summarise(system: str, rounds: Rounds, ours: Rounds, groups: list[str]) -> Figures:
    """`groups` has the group of each answer in a round."""
    answers, concurrency = _flat(rounds), len(rounds[0][0])
    timings = [sum((together([a.watch for a in wave]) for wave in r), Timing()) for r in rounds]
    rates = [each.decode_rate for each in timings if each.decode_rate]
    is_whole = answers[0].is_prefill_timed
    overall = [
        tokens / (t.prefill_seconds + t.decode_seconds)
        for own, t in zip(rounds, timings, strict=True)
        if is_whole and (tokens := sum(each.watch.tokens for each in _flat([own])))
    ]
    first_token = median(each.watch.timing().prefill_seconds for each in answers)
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
        concurrency=concurrency,
        decode_rate=median(rates) if rates else None,
        decode_rates=rates,
        overall_rate=median(overall) if overall else None,
        overall_rates=overall,
        prefill_rate=prefill if prefill and concurrency == 1 else None,
        cached_tokens=usage.cached_tokens,
        first_token_ms=1000 * first_token if is_whole else None,
        gap_p50_ms=float(np.percentile(gaps, 50)) if gaps else None,
        gap_p99_ms=float(np.percentile(gaps, 99)) if gaps else None,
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


def _flat(rounds: Rounds) -> list[Answer]:
    return [answer for waves in rounds for wave in waves for answer in wave]
