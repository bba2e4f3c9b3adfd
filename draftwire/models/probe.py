"""Finds out whether a model can run on packed trees, before any weight is fetched.

Stock modules take the rows of a pass for one text. That is harmless if rows meet only in our
attention, and if a row's position comes only from `position_ids`. So the model runs here with
stand-ins for its weights, and an attention that looks at no other row. Each row must then get the
logits of a plain call, in any order and in any company.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from draftwire.backends.base import Batch, DeltaWeights
from draftwire.cache.kv import Attention, KvShape, Recurrence
from draftwire.models.attention import OWN_ATTENTION, Mask, call_with
from draftwire.models.invariance import WholeVectors
from draftwire.models.latent import latent_of
from draftwire.models.skeleton import freeze_rope

ROWS = 18
TOLERANCE = 1e-3  # of the largest logit
# Tensors that may reach attention: two that go unused, and the sinks.
KNOWN = ("position_ids", "cache_position", "s_aux")


@dataclass(frozen=True)
class Findings:
    attention: list[Attention]  # for each call of a pass
    modules: list[nn.Module]  # that made those calls
    needs_whole_vectors: bool
    is_batch_invariant: bool  # on a CPU, bit for bit


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """On a busy machine, each of thousands of small operations would wait for all of torch's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_on_one_thread()
@torch.inference_mode()
def probe(
    whole: Any, trunk: Any, packed: Callable[[Batch], Tensor], vocab_size: int, context: int
) -> Findings:
    """`packed` gives the logits as we compute them. Raises ValueError if they can be wrong."""
    count = min(ROWS, context)
    tokens, positions = (5 + 7 * torch.arange(count)) % vocab_size, torch.arange(count)
    plain = _Recorder(context)
    with WholeVectors() as vectors:
        trunk(input_ids=tokens[None], **call_with(plain, (1, count)))
        if not plain.attention:
            raise ValueError(OWN_ATTENTION)
        # A multimodal model makes masks of its own, which reach only as far as its input.
        logits = whole(input_ids=tokens[None], **call_with(_Recorder(count), (1, count))).logits[0]
        freeze_rope(whole)

        def run(rows: list[int], *, beside_the_last: bool = False) -> Tensor:
            batch = _Isolated()
            batch.tokens, batch.positions = tokens[rows], positions[rows]
            if beside_the_last:
                batch.tokens = torch.cat([tokens[:1], batch.tokens])
                batch.positions = torch.cat([torch.tensor([context - 1]), batch.positions])
            return packed(batch)[-len(rows) :]

        with _MovedRanges(count + 1, context - count - 1):
            found = run([*reversed(range(count))], beside_the_last=True).flip(0)
        if not (found - logits).abs().max() <= TOLERANCE * logits.abs().max():
            raise ValueError("it mixes tokens outside attention, or does not follow position_ids")
        subsets = [count - 1], [0, 1], [*range(0, count, 4)]
        is_invariant = all(torch.equal(run(rows), found[rows]) for rows in subsets)
    return Findings(plain.attention, plain.modules, vectors.was_needed, is_invariant)


@_on_one_thread()
@torch.inference_mode()
def dry_run(forward: Callable[[Batch], object]) -> None:
    """One row through the stand-ins, which raises if the shapes of the parts do not fit."""
    batch = _Isolated()
    batch.tokens = batch.positions = torch.zeros(1, dtype=torch.long)
    forward(batch)


class _Isolated(Batch):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        width, group = value.shape[2], query.shape[1] // key.shape[1]
        return query[..., -width:] + (key[..., -width:] + value).repeat_interleave(group, 1)

    def recur(self, rows: Tensor, shape: Recurrence, weights: DeltaWeights) -> Tensor:
        return rows[:, : shape.values]


class _Recorder(_Isolated):
    """Notes what each call asks of attention, and refuses what our kernels do not do."""

    def __init__(self, context: int) -> None:
        self.attention: list[Attention] = []
        self.modules: list[nn.Module] = []
        self._stored: dict[object, tuple[int, Tensor, Tensor]] = {}
        self._window = cache(lambda mask: _window_of(mask, context))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        (rows, heads, head_dim), mask = query.shape, options.pop("mask")
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in KNOWN:
                raise ValueError(f"its attention takes {name}")
        kv = KvShape(key.shape[1], head_dim, value.shape[2] if latent_of(options["module"]) else 0)
        if (key.shape, value.shape) != tuple((rows, kv.heads, e) for e in (head_dim, kv.value_dim)):
            raise ValueError("its keys and values differ in shape")
        if not isinstance(mask, Mask):
            raise ValueError("its attention has a mask of its own making")
        scale, cap = options.get("scaling") or head_dim**-0.5, options.get("softcap") or 0.0
        layer = Attention(heads, kv, float(scale), self._window(mask), cap)
        # Layers that share their KV pass the very same tensors, which are kept alive here.
        memory = key.data_ptr(), value.data_ptr(), kv, layer.window
        first, *_ = self._stored.setdefault(memory, (len(self.attention), key, value))
        source = first if first < len(self.attention) else None
        has_sinks = options.get("s_aux") is not None
        self.attention.append(replace(layer, has_sinks=has_sinks, source=source))
        self.modules.append(options["module"])
        return super().attend(query, key, value)


def _window_of(mask: Mask, context: int) -> int:
    """The mask decides, as it does in eager attention. `sliding_window` may disagree with it."""
    keys, first = torch.arange(context), torch.tensor(0)
    queries = torch.tensor([0, 1, context // 3, context - 2, context - 1])[:, None]
    seen = mask.allows(first, first, queries, keys).expand(len(queries), context)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise ValueError("its attention is neither causal nor a causal sliding window")
    return window if window < context else 0


class _MovedRanges(TorchFunctionMode):
    """Moves a count of the rows to the context's end, where taking it for positions shows."""

    def __init__(self, rows: int, shift: int) -> None:
        super().__init__()
        self._rows, self._shift = rows, shift

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return (
            result + self._shift if func is torch.arange and len(result) == self._rows else result
        )
