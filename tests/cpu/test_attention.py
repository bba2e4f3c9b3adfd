import random
from dataclasses import replace

import pytest
import torch

from draftwire.backends import reference
from draftwire.backends.cpu import native
from draftwire.backends.cpu.cache import KvCache
from draftwire.backends.cpu.layout import Layout
from draftwire.cache.pages import PagePool, PageTable
from draftwire.models.blueprint import KvShape
from draftwire.sampling.tree import Tree

pytestmark = pytest.mark.usefixtures("kernels")
SHAPES = pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(1, 1, 2), (4, 4, 64), (9, 3, 22), (5, 1, 150)]
)
OPTIONS = pytest.mark.parametrize(
    "options",
    [{}, {"window": 2}, {"window": 19}, {"cap": 1.5}],
    ids=["full", "window-2", "window-19", "capped"],
)


class Rig:
    """One layer over shuffled pages full of NaN. A token names a query, key and value."""

    def __init__(self, heads, kv_heads, head_dim, window=0, cap=0):
        torch.manual_seed(0)
        self.vectors = [torch.randn(500, n, head_dim) for n in (heads, kv_heads, kv_heads)]
        self.options = {"scale": head_dim**-0.5, "window": window, "cap": cap}
        self.cache = KvCache(KvShape(1, kv_heads, head_dim), pages=64)
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        self.pool = PagePool(64)
        random.Random(0).shuffle(self.pool.free)

    def table(self, slots):
        table = PageTable(self.pool)
        assert table.reserve(slots)
        return table

    def attend(self, spans, layout=None):
        rows = [token for span in spans for token in span.tokens]
        qkv, out = torch.cat(self.vectors, dim=1)[rows], torch.empty_like(self.vectors[0][rows])
        shape = native.kernels.AttentionShape(out.shape[1], **self.options)
        packed, [kv] = (layout or Layout.of(spans)).packed(), self.cache.layers
        native.kernels.attend(qkv.flatten(1).numpy(), packed, *kv, shape, out.flatten(1).numpy())
        return out

    def as_chain(self, context):
        table = self.table(len(context))
        out = self.attend([table.extend(context, logit_rows=0)])[-1]
        table.release()
        return out

    def reference(self, context):
        query, keys, values = (each[context].double() for each in self.vectors)
        return reference.attention(query[-1], keys, values, **self.options)


def ragged_batch(rig):
    """Sequences in mid-prefill, each with a tree. Returns each row's output and its context."""
    rng, spans, contexts = random.Random(1), [], []
    for cached, new, nodes in [(0, 1, 0), (0, 40, 3), (15, 1, 20), (16, 16, 0), (70, 2, 9)]:
        tokens = rng.sample(range(500), cached + new)
        parents = tuple(rng.randrange(max(-1, node - 4), node) for node in range(nodes))
        tree = Tree(parents, tuple(rng.sample(range(500), nodes)))
        table = rig.table(cached + new + nodes)
        if cached:
            rig.attend([table.extend(tokens[:cached], logit_rows=0)])
        spans.append(
            table.extend(tokens[cached:], zip(parents, tree.tokens, strict=True), logit_rows=0)
        )
        contexts += [tokens[: cached + i + 1] for i in range(new)]
        contexts += [tokens + [tree.tokens[n] for n in tree.path_to(i)] for i in range(nodes)]
    return zip(rig.attend(spans), contexts, strict=True)


@SHAPES
@OPTIONS
def test_each_row_matches_the_reference_on_its_own_path(heads, kv_heads, head_dim, options):
    rig = Rig(heads, kv_heads, head_dim, **options)
    for out, context in ragged_batch(rig):
        torch.testing.assert_close(out.double(), rig.reference(context), rtol=1e-5, atol=1e-5)


@SHAPES
@OPTIONS
def test_a_node_has_the_bits_of_the_same_token_in_a_chain(heads, kv_heads, head_dim, options):
    rig = Rig(heads, kv_heads, head_dim, **options)
    for out, context in ragged_batch(rig):
        assert torch.equal(out, rig.as_chain(context))


def test_a_kept_path_is_moved_into_place_across_a_page_boundary():
    rig, prompt = Rig(4, 2, 8), list(range(14))
    table = rig.table(20)
    nodes = [(-1, 100), (-1, 101), (1, 102), (1, 103), (3, 104)]
    rig.attend([table.extend(prompt, nodes, logit_rows=0)])
    rig.cache.move(table.keep([1, 3, 4]))
    out = rig.attend([table.extend([200], logit_rows=0)])[0]
    assert torch.equal(out, rig.as_chain([*prompt, 101, 103, 104, 200]))


@pytest.mark.parametrize(
    ("array", "shift", "fault"),
    [
        ("page_tables", 64, "beyond the cache"),
        ("page_tables", -64, "negative"),
        ("tails", 16, "within its page table"),
        ("positions", 1, "within its page table"),
        ("row_starts", 1, "must rise from 0"),
    ],
)
def test_a_layout_that_points_outside_is_refused(array, shift, fault):
    rig = Rig(2, 2, 4)
    spans = [rig.table(3).extend([1, 2, 3], logit_rows=0)]
    layout = Layout.of(spans)
    with pytest.raises(ValueError, match=fault):
        rig.attend(spans, replace(layout, **{array: getattr(layout, array) + shift}))
