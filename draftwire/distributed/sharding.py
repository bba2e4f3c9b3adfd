"""One rank's part of a blueprint, which is itself the blueprint of a narrower model.

As in Megatron-LM, a rank has some heads of each attention and a slice of each MLP's inner width.
So each half of a layer gives a share, and the ranks' shares add up to the whole model's output.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass, replace

from draftwire.errors import StartupError
from draftwire.models.blueprint import (
    Attention,
    Blueprint,
    Cut,
    Mixture,
    Mlp,
    Parameter,
    Projection,
)


def shard(whole: Blueprint, index: int, count: int) -> Blueprint:
    heads, kv_heads = whole.heads, whole.kv.kv_heads
    fitting = [
        each
        for each in range(1, heads + 1)
        if not heads % each and not (kv_heads % each and each % kv_heads)
    ]
    if count not in fitting:
        raise StartupError(
            f"--tensor-parallel {count} cannot split {heads} heads with {kv_heads} KV heads;"
            f" these can: {', '.join(map(str, fitting))}"
        )
    cutter = _Cutter(whole, index, count)
    own = replace(
        whole,
        embedding=cutter.table(whole.embedding),
        head=cutter.table(whole.head),
        layers=tuple(
            replace(each, attention=cutter.attention(each.attention), mlp=cutter.feed(each.mlp))
            for each in whole.layers
        ),
        heads=heads // count,
        kv=replace(whole.kv, kv_heads=max(1, kv_heads // count)),
    )
    held = set(parameters_of(own)) - set(own.head.weights if own.tied else ())
    return replace(own, parameters=sum(math.prod(each.held_shape) for each in held))


def vocabulary_of(vocab_size: int, index: int, count: int) -> range:
    """The tokens in a rank's tables. All have as many, so the last ranks may repeat some."""
    size = -(-vocab_size // count)
    start = min(index * size, vocab_size - size)
    return range(start, start + size)


def parameters_of(part: object) -> Iterator[Parameter]:
    if isinstance(part, Parameter):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        for each in part if isinstance(part, tuple) else vars(part).values():
            yield from parameters_of(each)


@dataclass(frozen=True)
class _Cutter:
    whole: Blueprint
    index: int
    count: int

    def table(self, plan: Projection) -> Projection:
        return _outputs(plan, [vocabulary_of(self.whole.vocab_size, self.index, self.count)])

    def attention(self, plan: Attention) -> Attention:
        size, kv_heads = self.whole.kv.head_dim, self.whole.kv.kv_heads
        width, kv_width = self.whole.heads * size, kv_heads * size
        first = self.index * kv_heads // self.count  # with more ranks than KV heads, they repeat
        queries = self._slice(width)
        keys = values = range(first * size, (first + max(1, kv_heads // self.count)) * size)
        if len(plan.qkv.weights) == 1:  # stored side by side
            keys, values = _shifted(keys, width), _shifted(values, width + kv_width)
        qkv = _outputs(plan.qkv, [queries, keys, values])
        return replace(plan, qkv=qkv, output=self._inputs(plan.output, queries))

    def feed(self, plan: Mlp | Mixture) -> Mlp | Mixture:
        if isinstance(plan, Mlp):
            return self._mlp(plan)
        shared = self._mlp(plan.shared) if plan.shared else None
        return replace(plan, experts=tuple(map(self._mlp, plan.experts)), shared=shared)

    def _mlp(self, plan: Mlp) -> Mlp:
        inner = self._slice(math.prod(plan.down.weights[0].shape) // self.whole.width)
        up = _outputs(plan.up, [inner] * len(plan.up.weights))
        return replace(plan, up=up, down=self._inputs(plan.down, inner))

    def _inputs(self, plan: Projection, kept: range) -> Projection:
        """The bias must count once in the sum."""
        weight = plan.weights[0]._replace(cut=Cut(int(not plan.transposed), (kept,)))
        return replace(plan, weights=(weight,), adds_bias=not self.index)

    def _slice(self, width: int) -> range:
        return range(self.index * width // self.count, (self.index + 1) * width // self.count)


def _outputs(plan: Projection, kept: list[range]) -> Projection:
    """There is a range for each stored weight, or else all are of the only one."""
    ranges = [tuple(kept)] if len(plan.weights) == 1 else [(each,) for each in kept]

    def cut(parameters: tuple[Parameter, ...], axis: int) -> tuple[Parameter, ...]:
        pairs = zip(parameters, ranges, strict=bool(parameters))
        return tuple(each._replace(cut=Cut(axis, own)) for each, own in pairs)

    return replace(
        plan, weights=cut(plan.weights, int(plan.transposed)), biases=cut(plan.biases, 0)
    )


def _shifted(kept: range, by: int) -> range:
    return range(kept.start + by, kept.stop + by)
