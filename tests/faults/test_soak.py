from contextlib import ExitStack

from tests.faults.soak import FAULTS, MOST_GROWTH, Soak, pairs

SEEN = "finished", "cancelled", "drafted tokens", "predicted tokens", "tool calls", "long prompts"


async def test_a_short_soak_gives_right_answers_and_every_page_back(zoo, tmp_path):
    with ExitStack() as stack:
        soak = Soak(*pairs(zoo, tmp_path)["dense"], tmp_path, stack)
        await soak.run(requests=2000, clients=64, calm=2)
    assert not soak.problems
    assert all(soak.counts[each] for each in SEEN), soak.counts
    assert sum(name.startswith("faults") for name in soak.counts) == len(FAULTS)
    for name, (early, late) in soak.growth().items():
        assert late < MOST_GROWTH * early, name
