"""Holds each kind of kernel to its reference on the GPU at hand, before anything is served.

This also compiles and loads every sampling kernel that a request can need.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from draftwire.backends import reference
from draftwire.backends.base import Activation, DeltaWeights, NormWeights
from draftwire.backends.cuda.attention import attend, packer_for
from draftwire.backends.cuda.experts import Experts, group, product
from draftwire.backends.cuda.gpu import Gpu
from draftwire.backends.cuda.layers import activate, add_and_norm, rotate_and_store
from draftwire.backends.cuda.packing import PaddedBatch
from draftwire.backends.cuda.quantised import BLOCKS, FEW_ROWS, Packed, QuantisedLinear
from draftwire.backends.cuda.recurrence import RecurrentCache, recur
from draftwire.backends.cuda.sampling import CudaSampler, upload
from draftwire.cache.kv import Attention, KvShape, Recurrence, Visibility
from draftwire.cache.plan import CachePlan
from draftwire.cache.span import NO_STATE, PAGE_SIZE, Span, addresses
from draftwire.sampling import reference as sampling_reference
from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import Proposal, Tree
from draftwire.sampling.verification import NO_TOKEN, Draw, Likeliest
from draftwire.weights.quantised import Quantised, combine

VOCAB = 9001  # past the size at which a team of blocks divides its reductions
CONTEXT = 70  # enough for two partitions
SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(),
    Sampling(top_k=9, top_p=0.9, min_p=0.01),
    Sampling(seed=1, top_p=0.8),
)
# Token 1 is made likely, so a walk rejects a chosen child and a drawn one, and then descends.
TREE = Tree((-1, -1, -1, 2), (0, 2, 1, 3), (0.0,) * 4, (Proposal(-1, (2, 1), (0.5, 0.5), 1),))


def check_kernels(
    gpu: Gpu,
    plan: CachePlan,
    dtype: torch.dtype,
    quantised: Sequence[Quantised] = (),
    *,
    has_experts: bool,
) -> None:
    check = SelfCheck(gpu, dtype)
    check.norms()
    check.activations()
    kinds = (replace(each, visibility=Visibility.CAUSAL, source=None) for each in plan.attention)
    for layer in dict.fromkeys(kinds):
        check.attention(layer)
        check.prefill(layer)
    if plan.recurrence:
        check.recurrence(plan.recurrence)
    check.moves()
    if has_experts:
        check.experts()
    for weight in quantised:
        check.quantised(weight, has_experts=has_experts)
    for each in dict.fromkeys((dtype, torch.float32)):  # logits processors give fp32
        SelfCheck(gpu, each).sampling()


class SelfCheck:
    """Its inputs are the same in every run. A mismatch raises StartupError."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self._gpu, self._dtype, self._random = gpu, dtype, torch.Generator().manual_seed(0)

    def require_close(self, what: str, got: Tensor, expected: Tensor) -> None:
        """Within the rounding of its type, as a share of the largest value."""
        got, expected = got.cpu().double(), expected.cpu().double()
        share = 4 * torch.finfo(self._dtype).eps + 1e-3
        most = share * float(expected.nan_to_num(0, 0, 0).abs().max())
        self._require(what, torch.allclose(got, expected, rtol=0, atol=most, equal_nan=True))

    def norms(self) -> None:
        residual, delta, (weight, bias) = (
            self._draw(2, 1100),
            self._draw(2, 1100),
            self._draw(2, 1100),
        )
        rms = NormWeights(self._place(weight, torch.float32), 0.1)
        centred = rms._replace(bias=self._place(bias, torch.float32))
        held = self._place(residual, torch.float32)
        got = add_and_norm(held, self._place(delta), None, rms, self._dtype)
        self.require_close(
            "the norm kernel", got, reference.rms_norm(residual + delta, weight, 0.1)
        )
        got = add_and_norm(held, None, None, centred, self._dtype)
        expected = reference.layer_norm(residual + delta, weight, bias, 0.1)
        self.require_close("the norm kernel", got, expected)

    def activations(self) -> None:
        x = self._draw(1, 2200)
        for each in Activation:
            got = activate(self._place(x), each, gated=True)
            self.require_close(
                "the activation kernel", got, reference.activate(x, each, gated=True)
            )

    def attention(self, layer: Attention) -> None:
        """A root and two children of it, after a context in scattered pages."""
        heads, kv, pages = layer.heads, layer.kv, (3, 0, 4, 1, 2)
        span = Span(pages, (0, 0, 0), CONTEXT, ((CONTEXT + 1,), (CONTEXT + 2,)), 0)
        batch = self._pack(layer, span, prefill_rows=5)

        qkv = self._draw(4, heads + 2 * kv.heads, kv.head_dim)
        if kv.latent:
            qkv[:, -1] = qkv[:, -2]
        cache = self._draw(kv.planes, len(pages) * PAGE_SIZE, kv.heads, kv.head_dim)
        held_qkv, held_cache, angles = self._place(qkv), self._place(cache), None
        queries, keys, values = qkv[:3].split_with_sizes([heads, kv.heads, kv.heads], 1)
        if kv.head_dim % 2 == 0 and not kv.latent:
            turns = self._draw(4, kv.head_dim // 2).repeat(1, 2)
            cos, sin = turns.cos(), turns.sin()
            angles = self._place(cos, torch.float32), self._place(sin, torch.float32)
            queries, keys = (
                reference.rotate(e, cos[:3, None], sin[:3, None]) for e in (queries, keys)
            )
        rotate_and_store(held_qkv, batch.rows, held_cache, angles, None)
        at = addresses([(pages, range(CONTEXT + 3))]).tolist()
        cache[:, at[CONTEXT:]] = torch.stack([keys, values][: kv.planes])
        self.require_close("the kernel that rotates and stores the KV", held_cache, cache)

        sinks, held_sinks = self._sinks(layer)
        got = attend(held_qkv, batch, held_cache, layer, held_sinks)
        for row, own in enumerate(([], [at[-2]], [at[-1]])):
            context = held_cache.cpu().double()[:, at[:-2] + own]
            query = held_qkv[row, :heads].cpu().double()
            self.require_close("the kernel that rotates and stores the KV", query, queries[row])
            expected = _attention(query, context, layer, sinks)
            self.require_close("the attention kernel", got[row], expected)

    def prefill(self, layer: Attention) -> None:
        """Four rows of a prompt, as a prefill tile."""
        heads, kv, pages = layer.heads, layer.kv, (3, 0, 4, 1, 2)
        batch = self._pack(layer, Span(pages, (0,) * 4, CONTEXT, (), 0), prefill_rows=4)
        qkv = self._draw(4, heads + 2 * kv.heads, kv.head_dim)
        cache = self._draw(kv.planes, len(pages) * PAGE_SIZE, kv.heads, kv.head_dim)
        sinks, held_sinks = self._sinks(layer)
        out = attend(self._place(qkv), batch, self._place(cache), layer, held_sinks)
        for row, got in enumerate(out):
            context = cache[:, addresses([(pages, range(CONTEXT + 1 + row))]).tolist()]
            expected = _attention(qkv[row, :heads], context, layer, sinks)
            self.require_close("the prefill attention kernel", got, expected)

    def recurrence(self, shape: Recurrence) -> None:
        """A pass that writes a state, and one that reads it for a root and two children of that."""
        count, pages, fp32 = PAGE_SIZE + 1, (1, 0), torch.float32
        rows, sizes = self._draw(count + 3, shape.row_width), (shape.heads, shape.heads)
        vectors = [
            self._draw(shape.taps, shape.channels),
            *(self._draw(e).abs() / 4 for e in sizes),
        ]
        vectors.append(self._draw(shape.value_dim))
        held = DeltaWeights._make([*(self._place(each, fp32) for each in vectors), 0.1])
        cache = RecurrentCache(
            self._place(torch.zeros(2 * PAGE_SIZE, shape.slot_width)),
            self._place(torch.zeros(1, shape.state_width), fp32),
        )
        nodes = (count + 1,), (count + 2,)
        for span in (
            Span(pages, (0,) * count, 0, (), 0, pages, (NO_STATE, 0, 0, PAGE_SIZE)),
            Span(pages, (0,) * 3, count, nodes, 0, pages, (0, PAGE_SIZE, NO_STATE, 0)),
        ):
            batch = self._pack(Attention(1, KvShape(1, 1), 1), span, prefill_rows=count + 1)
            assert batch.windowed, "the span has the window's pages"
            given = self._place(rows[span.slots.start : span.slots.stop])
            got = recur(given, batch.windowed, cache, shape, held)
        weights = DeltaWeights._make([*vectors, 0.1])
        for row, own in enumerate(([], [count + 1], [count + 2])):
            expected = reference.recurrence(rows[[*range(count + 1), *own]], shape, weights)
            self.require_close("the kernels of recurrence", got[row], expected[-1])

    def moves(self) -> None:
        cache = self._draw(2, 8, 38)
        held = self._place(cache)
        paths = np.array([0, 2, 3], np.int32), np.array([[1, 0], [3, 1], [7, 5]], np.int32)
        torch.ops.draftwire.move_kv(held, *upload(self._gpu, *paths))
        cache[:, [0, 1, 5]] = cache[:, [1, 3, 7]]
        self.require_close("the kernel that moves the KV", held, cache)

    def experts(self) -> None:
        x, up, down = self._draw(2, 70), self._draw(3, 2 * 37, 70) / 8, self._draw(3, 70, 37) / 8
        chosen, silu = torch.tensor([[2, 0], [0, 1]]), Activation.SILU
        got = Experts(self._place(up), self._place(down), self._dtype)(
            self._place(x),
            chosen.to(self._gpu.device),
            partial(activate, activation=silu, gated=True),
        )
        self.require_close("the experts' kernel", got, reference.experts(x, chosen, up, down, silu))

    def quantised(self, weight: Quantised, *, has_experts: bool) -> None:
        """With each number of rows that takes a kernel of its own."""
        what, device = f"the kernel for {weight.coding.bits}-bit weights", self._gpu.device
        linear = QuantisedLinear(Packed.of(weight, device), None, self._dtype)
        x, wide = self._draw(FEW_ROWS + 1, weight.shape[1]), weight.dequantise()
        expected = reference.linear(x, wide, None)
        for rows in (*BLOCKS, len(x)):
            self.require_close(what, linear(self._place(x[:rows])), expected[:rows])
        self.require_close(what, linear.rows(torch.tensor([0], device=device)), wide[:1])
        if has_experts:
            stack = Packed.of(combine([weight, weight], torch.stack), device)
            groups = group(torch.tensor([1, 0], dtype=torch.int32, device=device), 2)
            got = product(self._place(x[:2]), stack, groups, pairs_per_input=1)
            self.require_close(f"{what} of experts", got, expected[:2])

    def sampling(self) -> None:
        sampler, logits = CudaSampler(self._gpu), self._draw(len(SAMPLINGS), 1 + len(TREE), VOCAB)
        logits[:, :, :3] = torch.tensor([-5, 9, -5])
        draws = [Draw(each, 5, key) for key, each in enumerate(SAMPLINGS)]
        got = sampler.verify(self._place(logits.flatten(0, 1)), [TREE] * len(draws), draws)
        expected = [
            sampling_reference.verify(e, TREE, d) for e, d in zip(logits, draws, strict=True)
        ]
        self._require("the verification kernel", got == expected)
        found = Likeliest.of(sampler.likeliest(self._place(logits[0, :3]), draws[:3], 32))
        for tokens, weights, own, sampling in zip(*found, logits[0], SAMPLINGS, strict=False):
            probs = sampling_reference.probabilities(own, sampling).numpy()
            due = np.sort(probs)[:-33:-1], np.where(tokens == NO_TOKEN, 0, probs[tokens])
            is_right = all(np.allclose(weights, each, rtol=1e-3, atol=0) for each in due)
            self._require("the kernel that finds the likeliest tokens", is_right)

    def _pack(self, layer: Attention, span: Span, prefill_rows: int) -> PaddedBatch:
        sizes = {"max_rows": max(4, len(span.tokens)), "max_batch": 1, "pages": len(span.pages)}
        sizes |= dict.fromkeys(("has_window_pages", "has_states"), bool(span.window_pages))
        packer = packer_for([layer], self._dtype, self._gpu, **sizes, prefill_rows=prefill_rows)
        packer = replace(packer, spare_partitions=2)
        [packed] = packer.passes([span])
        return packer.view(upload(self._gpu, packed.words)[0], packed.bucket)

    def _sinks(self, layer: Attention) -> tuple[Tensor | None, Tensor | None]:
        """Large enough to matter. The second is on the GPU."""
        sinks = 4 + self._draw(layer.heads)
        return (sinks, self._place(sinks, torch.float32)) if layer.has_sinks else (None, None)

    def _draw(self, *shape: int) -> Tensor:
        """In fp64, with values that the type under test holds exactly."""
        return torch.randn(shape, generator=self._random).to(self._dtype).double()

    def _place(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return values.to(self._gpu.device, dtype or self._dtype, copy=True).contiguous()

    def _require(self, what: str, holds: bool) -> None:
        self._gpu.require_right(what, holds, self._dtype)


def _attention(query: Tensor, context: Tensor, layer: Attention, sinks: Tensor | None) -> Tensor:
    """The reference's result, for a context [planes, positions, kv_heads, head_dim]."""
    keys, values = context[0], context[-1, ..., : layer.kv.value_dim]
    return reference.attention(
        query, keys, values, scale=layer.scale, window=layer.window, cap=layer.cap, sinks=sinks
    ).flatten()
