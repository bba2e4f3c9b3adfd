from contextlib import ExitStack

from tests.faults.soak import MOST_GROWTH, Soak


async def test_a_short_soak_gives_right_answers_and_every_page_back(zoo, tmp_path):
    with ExitStack() as stack:
        soak = Soak(zoo, tmp_path, stack)
        await soak.run(seconds=30, clients=64)
    assert not soak.problems
    assert all(soak.counts[each] for each in ("finished", "cancelled", "drafted tokens"))
    assert sum(name.startswith("faults") for name in soak.counts) == 5
    for name, (early, late) in soak.growth().items():
        assert late < MOST_GROWTH * early, name
