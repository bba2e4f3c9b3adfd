"""Prints a benchmark's figures."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from math import exp, log, sqrt
from statistics import fmean, median, stdev

from rich import box
from rich.console import Console
from rich.table import Table

from draftwire_cli.bench.figures import PHASES, Figures
from draftwire_cli.terminal import printable

POSITIONS = 8

out = Console(markup=False, highlight=False, emoji=False)


def show(results: list[Figures], *, is_cached: bool = False) -> None:
    for title, compared in groupby(results, lambda each: each.title):
        out.print(f"\n{title}")
        _show([*compared], is_cached=is_cached)


def _show(results: list[Figures], *, is_cached: bool) -> None:
    """The others are compared with the first."""
    for table in tables(results):
        out.print(table)
    for line in _verdicts(results):
        out.print(printable(line))
    for each in results:
        if each.rate:
            out.print(printable(f"{each.system} had {each.in_flight:.1f} requests on average"))
        if each.cached_tokens and not is_cached:
            warning = "has its prompt cache on, so its prefill is not comparable"
            out.print(printable(f"{each.system} {warning}"))
        if each.acceptance_length:
            depths = " ".join(f"{share:.0%}" for share in each.acceptance_by_position[:POSITIONS])
            groups = (f"{g or 'no group'} {n:.2f}" for g, n in each.acceptance_by_group.items())
            out.print(printable(f"{each.system}, accepted by position: {depths or 'none'}"))
            out.print(printable(f"{each.system}, acceptance length: {', '.join(groups)}"))


def tables(results: list[Figures]) -> Iterator[Table]:
    ours = results[0]
    yield _table(
        [
            "Decode\ntokens/s",
            "Overall\ntokens/s",
            "Compared\nrange",
            "Against\nthe first",
            "Same\noutput",
        ],
        (
            [
                each.system,
                *(_shown(rate, "{:.2f}") for rate in (each.decode_rate, each.overall_rate)),
                f"{min(rates):.2f}-{max(rates):.2f}" if (rates := each.compared_rates) else "-",
                _against(each, ours),
                f"{each.same_answers}/{each.answers}",
            ]
            for each in results
        ),
    )
    yield _table(
        [
            "Prefill\ntokens/s",
            *(
                f"{name}\n{share} ms"
                for name in ("First", "Token", "Gap")
                for share in ("p50", "p99")
            ),
        ],
        (
            [
                e.system,
                *map(
                    _shown,
                    (
                        e.prefill_rate,
                        e.first_token_ms,
                        e.first_token_p99_ms,
                        e.token_p50_ms,
                        e.token_p99_ms,
                        e.gap_p50_ms,
                        e.gap_p99_ms,
                    ),
                ),
            ]
            for e in results
        ),
    )
    yield _table(
        ["Accept.\nlength", "Steps\ndrafted", "Drafted\nahead", *(f"{p}\nms" for p in PHASES)],
        (
            [
                each.system,
                _shown(each.acceptance_length, "{:.2f}"),
                *(_shown(share, "{:.0%}") for share in (each.drafted_share, each.hit_rate)),
                *(f"{each.step_ms[phase]:.2f}" for phase in PHASES),
            ]
            for each in results
            if each.step_ms
        ),
    )


def _against(other: Figures, ours: Figures) -> str:
    if other is ours or not (ours.compared_rates and other.compared_rates):
        return "-"
    ratio = median(other.compared_rates) / median(ours.compared_rates)
    return f"{ratio:.2f}x faster" if ratio >= 1 else f"{1 / ratio:.2f}x slower"


def _verdicts(results: list[Figures]) -> Iterator[str]:
    """A machine's slow drift cancels within a round, and the error shows the noise that is left."""
    if timed := [each for each in results if each.compared_rates]:
        fastest = max(timed, key=lambda each: median(each.compared_rates))
        yield f"Fastest, by {fastest.compared}: {fastest.system}"
    if results[0].rate:  # a system may be quick for each answer because it lets the others queue
        fastest = max(results, key=lambda each: each.overall_rate or 0)
        yield f"Fastest, with the wait for the first token included: {fastest.system}"
    ours, *others = results
    for each in others:
        # A round with no tokens to time has no rate, and then the rest cannot be paired.
        if len(ours.overall_rates) == len(ours.compared_rates) == len(each.compared_rates) > 1:
            pairs = zip(ours.compared_rates, each.compared_rates, strict=True)
            logs = [log(our / their) for our, their in pairs]
            mean, error = fmean(logs), stdev(logs) / sqrt(len(logs))
            faster, slower = (ours, each) if mean >= 0 else (each, ours)
            ratio, doubt = exp(abs(mean)), ", which may be noise" * (abs(mean) <= 2 * error)
            yield (
                f"{faster.system} is faster than {slower.system}, round by round:"
                f" {ratio:.2f}x ± {ratio * error:.2f}{doubt}"
            )


def _table(headings: list[str], rows: Iterable[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    table.add_column("System", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _shown(figure: float | None, form: str = "{:.1f}") -> str:
    return "-" if figure is None else form.format(figure)
