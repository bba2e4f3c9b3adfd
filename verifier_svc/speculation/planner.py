"""Prices a drafter's nodes so that the whole batch gains by each, and backs off if it never does.

It knows only finished steps, so no choice of its own can depend on the tree that it sizes.
"""

from dataclasses import dataclass
from math import ceil, inf, sqrt
from statistics import median_low

import numpy as np

from draftwire.protocol.speculation import Prices
from verifier_svc.engine.scheduler import Load
from verifier_svc.speculation.costs import Costs

HOPE = 0.8  # the chance that a good draft's node is right
ALLOWANCE = 3.0  # the tokens that a trial may lose, times the root of the batch's size
MOST_SAVED = 10  # allowances
PROBE_SHARE = 0.5  # of an allowance, for a draft that has failed and not yet saved up since
FIRST_BACKOFF, LONGEST_BACKOFF = 16, 1024  # steps
BACKOFF_GROWTH = 8
MATCH_TOKENS = 3  # that a sure match is expected to gain in a step
FEWEST_STEPS, LEAST_PROMISE = 8, 0.05
FORGETTING = 0.05  # for each step
# The first trees of a lone sequence get a few nodes at this price, whatever the costs say.
FIRST_TREES, FIRST_NODES, FIRST_PRICE = 3, 3, 0.2


@dataclass(frozen=True)
class Result:
    """One drafter's part in a step."""

    rows: int  # of the whole pass
    wait: float  # seconds for which the target stood idle before it
    trees: int = 0
    nodes: int = 0
    accepted: int = 0
    latency: float = 0.0  # seconds from asking to the last tree


@dataclass
class _Account:
    """How drafting has gone at batches of about one size."""

    balance: float = 0.0  # tokens gained over plain decoding
    losses: tuple[float, float] = (0, 0)  # the two largest of single steps, in order
    backoff: int = 0  # steps until drafting is tried again
    next_backoff: int = FIRST_BACKOFF
    steps: int = 0
    nodes: float = 1.0  # this and the rest are recent means: two for a tree, and two for a step
    accepted: float = 0.0
    wait: float = 0.0
    latency: float = 0.0
    waits: tuple[float, ...] = (0,)  # the last three, whose median leaves a stall out


class Planner:
    def __init__(self, costs: Costs, *, may_back_off: bool = True) -> None:
        self._costs, self._may_back_off = costs, may_back_off
        self._accounts: dict[int, _Account] = {}
        self._trees = 0  # the steps that had any of its nodes

    def is_backing_off(self, load: Load) -> bool:
        return self._account(load).backoff > 0

    def wake(self, load: Load) -> None:
        """Ends a back-off for a sure match, unless even that could not repay the wait for it."""
        account = self._account(load)
        if account.wait * self._plain_rate(load) < MATCH_TOKENS:
            account.backoff = 0

    def gain(self, load: Load) -> float:
        """The seconds that a good draft could save for each token. Without any, none is asked."""
        if self._costs.steps < 2:
            return inf
        if not load.drafted:
            return 0
        count, depths = load.sequences, np.arange(5)
        passes = self._costs.seconds(count + load.drafted * depths, count, load.context)
        per_token = passes / (count + load.drafted * (np.cumsum(HOPE**depths) - 1))
        least = FIRST_PRICE * passes[0] if self._is_exploring(load) else 0
        return float(max(least, per_token[0] - per_token.min())) * count / load.drafted

    def promise(self, load: Load) -> float:
        """The share of `gain` that its record at this batch size gives reason to expect."""
        account = self._account(load)
        return min(1, max(LEAST_PROMISE, account.accepted)) if account.steps >= FEWEST_STEPS else 1

    def gains_by_alternating(self, load: Load) -> bool:
        """Whether two passes of half the batch cost less than one pass and the wait for trees."""
        account = self._account(load)
        rows = load.sequences + load.drafted * account.nodes
        split = 2 * self._seconds(rows / 2, load, 2) - self._seconds(rows, load)
        return account.steps > 0 and split < account.latency

    def prices(self, load: Load, most_nodes: int) -> Prices:
        """A node is worth its row if it is likelier than the tokens that the row's time yields."""
        if self.is_backing_off(load) or not self._costs.knows_plain_decoding:
            return Prices((), 0)
        account, groups = self._account(load), load.groups
        rate, peers = self._rate(load), max(0, load.drafted / groups - 1)
        # If many trees could all grow at once, each must do so by steps.
        ranks = np.arange(min(most_nodes, ceil(2 * account.nodes + most_nodes / (1 + peers))))
        # The other trees' sizes are not known, so the slope is taken over their likely range.
        fewest = load.sequences / groups + load.prefill_rows
        rows, spread = fewest + peers * account.nodes + ranks, sqrt(peers) * (1 + account.nodes) / 2
        ends = np.stack([np.maximum(rows - spread, fewest), rows + spread + 1])
        low, high = self._costs.seconds(ends, load.sequences / groups, load.context)
        prices = np.maximum.accumulate(rate * (high - low) / (ends[1] - ends[0])).clip(0, 1)
        if self._is_exploring(load):
            prices[:FIRST_NODES] = prices[:FIRST_NODES].clip(0, FIRST_PRICE)
        return Prices(tuple(prices[: max(1, (prices < 1).sum())].tolist()), rate)

    def record(self, load: Load, result: Result) -> None:
        """Takes every step, with trees or without."""
        account = self._account(load)
        self._trees += bool(result.nodes)
        if account.backoff or not result.trees:
            account.backoff = max(0, account.backoff - 1)
            return
        account.steps += 1
        weight = max(FORGETTING, 1 / account.steps)
        account.nodes += weight * (result.nodes / result.trees - account.nodes)
        account.accepted += weight * (result.accepted / result.trees - account.accepted)
        account.waits = (*account.waits[-2:], result.wait)
        account.wait += weight * (median_low(account.waits) - account.wait)
        account.latency += weight * (result.latency - account.latency)

        allowance = ALLOWANCE * sqrt(load.sequences)
        most_lost = allowance * (1 if account.next_backoff == FIRST_BACKOFF else PROBE_SHARE)
        gained = result.accepted - self._plain_rate(load) * self._spent(load, result)
        account.balance += gained
        # The worst step may have been a stall, so it counts as no worse than the second worst.
        _, second, worst = sorted([*account.losses, -gained])
        account.losses = second, worst
        if account.balance >= MOST_SAVED * allowance:
            account.balance, account.next_backoff = MOST_SAVED * allowance, FIRST_BACKOFF
            account.losses = 0, 0
        elif account.balance + worst - second < -most_lost and self._may_back_off:
            account.balance, account.losses, account.backoff = 0, (0, 0), account.next_backoff
            account.next_backoff = min(BACKOFF_GROWTH * account.next_backoff, LONGEST_BACKOFF)

    def _is_exploring(self, load: Load) -> bool:
        """A stalled prefill can make every node look too dear, and plain steps never correct it."""
        return load.sequences == 1 and self._trees < FIRST_TREES

    def _account(self, load: Load) -> _Account:
        return self._accounts.setdefault(load.sequences.bit_length(), _Account())

    def _spent(self, load: Load, result: Result) -> float:
        """The seconds that plain decoding would not have taken."""
        count, groups = load.sequences, load.groups
        nodes = self._seconds(result.rows, load) - self._seconds(result.rows - result.nodes, load)
        split = self._seconds(count / groups, load, groups) - self._seconds(count, load) / groups
        return nodes + split + result.wait

    def _rate(self, load: Load) -> float:
        """The tokens that a second yields."""
        account, groups = self._account(load), load.groups
        rows = load.sequences + load.drafted * account.nodes
        seconds = groups * (self._seconds(rows / groups, load, groups) + account.wait)
        tokens = load.sequences + load.drafted * account.accepted
        return max(tokens / seconds, self._plain_rate(load))

    def _plain_rate(self, load: Load) -> float:
        return load.sequences / self._seconds(load.sequences, load)

    def _seconds(self, rows: float, load: Load, groups: int = 1) -> float:
        return max(1e-9, float(self._costs.seconds(rows, load.sequences / groups, load.context)))
