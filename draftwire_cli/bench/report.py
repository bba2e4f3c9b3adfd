"""Turns a benchmark's answers into its table."""

from statistics import median

from rich import box
from rich.table import Table

from draftwire import Usage
from draftwire_cli.bench.systems import Answer
from draftwire_cli.timing import Timing

Rounds = list[list[Answer]]  # one system's answers, by round and prompt


def table(results: dict[str, Rounds]) -> Table:
    """One row for each system. The others are compared with the first."""
    figures = (
        "Median\ndecode\ntokens/s",
        "Range",
        "Our\nspeed-up",
        "Prefill\ntokens/s",
        "Accept.\nlength",
    )
    shown = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    shown.add_column("System")
    for heading in (*figures, "Same\ntokens"):
        shown.add_column(heading, justify="right", no_wrap=True)
    ours = next(iter(results.values()))
    for name, rounds in results.items():
        rates, our_rates = decode_rates(rounds), decode_rates(ours)
        compared = rounds is not ours and rates and our_rates
        usage = sum((answer.usage or Usage() for each in rounds for answer in each), Usage())
        prefill_seconds = median(_total(each).prefill_seconds for each in rounds)
        prompt_tokens = usage.prompt_tokens / len(rounds)
        shown.add_row(
            name,
            f"{median(rates):.2f}" if rates else "-",
            f"{min(rates):.2f}-{max(rates):.2f}" if rates else "-",
            f"{median(our_rates) / median(rates):.2f}x" if compared else "-",
            f"{prompt_tokens / prefill_seconds:.1f}" if prompt_tokens else "-",
            f"{usage.acceptance_length:.2f}" if usage.acceptance_length else "-",
            _agreement(rounds, ours) if rounds is not ours else "-",
        )
    return shown


def decode_rates(rounds: Rounds) -> list[float]:
    """Each round's tokens over its seconds, both summed over the prompts before dividing."""
    return [rate for each in rounds if (rate := _total(each).decode_rate)]


def _total(answers: list[Answer]) -> Timing:
    return sum((answer.timing for answer in answers), Timing())


def _agreement(rounds: Rounds, ours: Rounds) -> str:
    same = [
        answer.tokens == our.tokens
        for pair in zip(rounds, ours, strict=True)
        for answer, our in zip(*pair, strict=True)
    ]
    return f"{sum(same)}/{len(same)}"
