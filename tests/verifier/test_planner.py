"""The planner against simulated machines and drafts. No clock is read."""

from dataclasses import dataclass
from random import Random

import numpy as np
import pytest

from verifier_svc.engine.scheduler import Load
from verifier_svc.speculation.costs import Costs
from verifier_svc.speculation.planner import LONGEST_BACKOFF, Planner, Result

MOST_NODES = 32


def cpu(rows):
    """Memory binds up to four rows, and then arithmetic."""
    return max(0.14, 0.02 + 0.03 * rows)


def gpu(rows):
    return max(0.008 + 2e-6 * rows, 3e-5 * rows)


@dataclass
class World:
    """Every tree is a chain, each of whose nodes is right with the same chance."""

    curve: object
    sequences: int
    chance: float
    level: float = 0.05  # what drafting one takes, as a share of a plain pass
    trip: float = 0.0  # seconds
    claimed: float | None = None  # the chance that the draft believes in

    def __post_init__(self):
        self.random, self.costs, self.sizes = Random(0), Costs(), []
        self.planner, self.load = Planner(self.costs), Load(self.sequences, self.sequences, 100)

    def wait(self, nodes):
        return nodes * self.level * self.curve(1) + self.trip if nodes else 0

    def fixed_rate(self, nodes):
        tokens = self.sequences * sum(self.chance**depth for depth in range(nodes + 1))
        return tokens / (self.curve(self.sequences * (1 + nodes)) + self.wait(nodes))

    @property
    def best_rate(self):
        return max(map(self.fixed_rate, range(MOST_NODES + 1)))

    def planned_nodes(self):
        prices, chance = self.planner.prices(self.load, MOST_NODES), self.claimed or self.chance
        assert list(prices.nodes) == sorted(prices.nodes)
        level = prices.second * self.level * self.curve(1) / self.sequences
        return sum(chance**depth >= price + level for depth, price in enumerate(prices.nodes, 1))

    def run(self, steps, target=1, draft=1):
        """The rate that the planned sizes yield in expectation. Either model may be slowed down."""
        tokens = seconds = 0
        for _ in range(steps):
            asked = self.planner.gain(self.load) > 0 and not self.planner.is_backing_off(self.load)
            self.sizes.append(nodes := self.planned_nodes() if asked else 0)
            count, wait = self.sequences, draft * self.wait(max(asked, nodes))
            rows, accepted = count * (1 + nodes), sum(self.accepted(nodes) for _ in range(count))
            self.costs.record(
                rows, count, 100, target * self.curve(rows) * self.random.uniform(0.95, 1.05)
            )
            result = Result(rows, wait, count * asked, count * nodes, accepted, wait)
            self.planner.record(self.load, result)
            seconds += self.curve(rows) + wait
            tokens += self.fixed_rate(nodes) * (self.curve(rows) + self.wait(nodes))
        return tokens / seconds

    def accepted(self, nodes):
        return next((n for n in range(nodes) if self.random.random() >= self.chance), nodes)


@pytest.mark.parametrize("chance", [0.4, 0.7, 0.9])
@pytest.mark.parametrize("sequences", [1, 4, 16, 64])
@pytest.mark.parametrize("curve", [cpu, gpu])
def test_it_comes_close_to_the_best_fixed_size(curve, sequences, chance):
    world = World(curve, sequences, chance)
    world.run(100)
    assert world.run(400) > 0.95 * world.best_rate


def test_trees_are_larger_on_a_flat_curve_and_over_a_slow_link_and_smaller_in_a_crowd():
    def size(curve, sequences, **options):
        (world := World(curve, sequences, 0.85, level=0.02, **options)).run(300)
        return np.mean(world.sizes[-100:])

    assert size(gpu, 1) > 2 * size(cpu, 1) > 0
    assert size(cpu, 1, trip=0.15) > size(cpu, 1)
    assert size(gpu, 1) > size(gpu, 64) > size(cpu, 64) == 0


@pytest.mark.parametrize("sequences", [1, 4, 32])
@pytest.mark.parametrize("curve", [cpu, gpu])
def test_a_draft_that_is_sure_and_wrong_costs_under_three_percent(curve, sequences):
    world = World(curve, sequences, chance=0, claimed=0.8)
    assert world.run(1500) > 0.97 * world.fixed_rate(0)
    assert np.count_nonzero(world.sizes) < 75


def test_the_first_probes_of_a_useless_draft_cost_under_two_percent():
    world = World(cpu, 1, chance=0, claimed=0.8)
    assert world.run(500) > 0.98 * world.fixed_rate(0)


def test_a_probe_brings_a_draft_back_once_it_is_good():
    world = World(cpu, 1, chance=0, claimed=0.8)
    world.run(2000)
    world.chance = 0.8
    world.run(LONGEST_BACKOFF + 50)
    assert world.run(200) > 0.95 * world.best_rate


@pytest.mark.parametrize("slowdown", [3, 10, 100])
@pytest.mark.parametrize("stalled", ["prefill", *range(6)])
@pytest.mark.parametrize("part", ["target", "draft"])
def test_one_slow_early_pass_decides_nothing(part, stalled, slowdown):
    def run(slowdown):
        world = World(cpu, 1, chance=0.8)
        world.costs.record(35, 1, 100, cpu(35) * (slowdown if stalled == "prefill" else 1))
        for step in range(12):
            world.run(1, **{part: slowdown if step == stalled else 1})
        assert np.count_nonzero(world.sizes) >= 8
        return world.run(50)

    assert run(slowdown) > 0.9 * run(1)


def test_a_machine_on_which_no_row_can_gain_is_probed_once():
    world = World(lambda rows: 0.1 * rows, 1, chance=0.8)
    world.costs.record(2, 1, 100, 0.2)
    assert world.run(1500) > 0.97 * world.fixed_rate(0)
    assert 0 < np.count_nonzero(world.sizes) < 5


def test_a_poor_record_lowers_the_promise_at_that_batch_size_alone():
    poor, good = (World(cpu, 1, chance, claimed=0.8) for chance in (0, 0.8))
    for world in (poor, good):
        world.run(200)
    assert 0 < poor.planner.promise(poor.load) < 0.1
    assert good.planner.promise(good.load) == poor.planner.promise(Load(8, 8, 100)) == 1


def test_a_round_trip_that_eats_the_gain_stops_the_drafting():
    world = World(gpu, 1, chance=0.6, trip=0.05)
    world.run(400)
    assert world.run(1000) > 0.97 * world.fixed_rate(0)


@pytest.mark.parametrize(("level", "expected"), [(0.001, False), (0.3, True)])
def test_a_batch_is_split_only_if_that_hides_more_than_it_costs(level, expected):
    world = World(lambda rows: 0.01 + 0.001 * rows, 16, chance=0.9, level=level, trip=level / 20)
    world.run(200)
    assert world.planner.gains_by_alternating(world.load) == expected


def test_a_fixed_budget_is_never_rested_and_still_takes_turns():
    world = World(lambda rows: 0.01 + 0.001 * rows, 16, chance=0)
    world.run(50)
    planner = Planner(world.costs, may_back_off=False)
    for _ in range(50):
        planner.record(world.load, Result(48, wait=1, trees=16, nodes=32, latency=1))
    assert (planner.is_backing_off(world.load), planner.gains_by_alternating(world.load)) == (
        False,
        True,
    )


def test_one_request_among_plain_ones_is_judged_by_its_own_rows():
    costs = Costs()
    for rows in [*range(1, 512, 3)]:
        costs.record(rows, 1, 0, gpu(rows))
    assert Planner(costs).gain(Load(230, 230, 0)) < Planner(costs).gain(Load(230, 1, 0)) / 2


def test_costs_are_learned_against_rows_and_context_despite_stalls():
    def true(rows, sequences, context):
        return cpu(rows) + 2e-5 * context * sequences + 2e-6 * context * rows

    costs, random = Costs(), Random(0)
    for step in range(1, 600):
        sequences, context = random.choice([1, 2, 8]), random.randint(10, 2000)
        shape = sequences * random.randint(1, 8), sequences, context
        costs.record(*shape, true(*shape) * (1 if step % 50 else 30))
    for shape in (1, 1, 50), (4, 1, 50), (8, 1, 1500), (48, 8, 1000):
        assert costs.seconds(*shape) == pytest.approx(true(*shape), rel=0.08)
