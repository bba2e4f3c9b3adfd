"""Prints a benchmark's figures."""

from collections.abc import Iterable, Iterator
from math import exp, log, sqrt
from statistics import fmean, median, stdev

from rich import box
from rich.console import Console
from rich.table import Table

from draftwire_cli.bench.figures import PHASES, Figures
from draftwire_cli.terminal import printable

POSITIONS = 8

out = Console(markup=False, highlight=False, emoji=False)


def show(results: list[Figures]) -> None:
    """Those of one concurrency. The others are compared with the first."""
    out.print(f"\n{results[0].concurrency} at once")
    for table in tables(results):
        out.print(table)
    for line in _speed_ups_by_round(results):
        out.print(printable(line))
    for each in results:
        if each.cached_tokens:
            warning = "has its prompt cache on, so its prefill is not comparable"
            out.print(printable(f"{each.system} {warning}"))
        if each.acceptance_length:
            depths = " ".join(f"{share:.0%}" for share in each.acceptance_by_position[:POSITIONS])
            groups = (f"{g or 'no group'} {n:.2f}" for g, n in each.acceptance_by_group.items())
            out.print(printable(f"{each.system}, accepted by position: {depths or 'none'}"))
            out.print(printable(f"{each.system}, acceptance length: {', '.join(groups)}"))


def tables(results: list[Figures]) -> Iterator[Table]:
    ours, kind = results[0].compared_rates, "Decode" if results[0].concurrency == 1 else "Overall"
    yield _table(
        [
            "Decode\ntokens/s",
            "Overall\ntokens/s",
            f"{kind}\nrange",
            "Our\nspeed-up",
            "Same\noutput",
        ],
        (
            [
                each.system,
                *(_shown(rate, "{:.2f}") for rate in (each.decode_rate, each.overall_rate)),
                f"{min(rates):.2f}-{max(rates):.2f}" if (rates := each.compared_rates) else "-",
                f"{median(ours) / median(rates):.2f}x" if ours and rates else "-",
                f"{each.same_answers}/{each.answers}",
            ]
            for each in results
        ),
    )
    yield _table(
        ["Prefill\ntokens/s", "First\ntoken ms", "p50\ngap ms", "p99\ngap ms"],
        (
            [e.system, *map(_shown, (e.prefill_rate, e.first_token_ms, e.gap_p50_ms, e.gap_p99_ms))]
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


def _speed_ups_by_round(results: list[Figures]) -> Iterator[str]:
    """A machine's slow drift cancels within a round, and the error shows the noise that is left."""
    ours, *others = results
    for each in others:
        # A round with no tokens to time has no rate, and then the rest cannot be paired.
        if len(ours.overall_rates) == len(ours.compared_rates) == len(each.compared_rates) > 1:
            pairs = zip(ours.compared_rates, each.compared_rates, strict=True)
            logs = [log(our / their) for our, their in pairs]
            ratio = exp(fmean(logs))
            error = ratio * stdev(logs) / sqrt(len(logs))
            yield f"{ours.system} over {each.system}, round by round: {ratio:.2f}x ± {error:.2f}"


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
