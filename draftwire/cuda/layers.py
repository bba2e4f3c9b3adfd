"""The kernels between a layer's matrix products, in Triton. They compute in fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.cuda.batch import Rows
from draftwire.cuda.jit import jit, tl, triton


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


def add_rms_norm(residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
    """Adds `delta` to the fp32 `residual` [rows, width] in place, and returns the sum's norm."""
    (rows, width), out = residual.shape, torch.empty_like(delta)
    block = triton.next_power_of_2(width)
    _add_rms_norm[rows,](residual, delta, *norm, out, width, block, num_warps=8)
    return out


def gated_silu(gate_up: Tensor) -> Tensor:
    rows, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(rows, width)
    _gated_silu[rows, triton.cdiv(width, block)](gate_up, out, width, block)
    return out


def rotate_and_store(
    qkv: Tensor,  # [rows, heads + 2 * kv_heads, head_dim]
    rows: Rows,
    cache: Tensor,  # one layer's, [2, slots, kv_heads, head_dim]
    rotary: tuple[Tensor, Tensor],
    head_norms: tuple[Norm, Norm] | None,
) -> None:
    """Norms and rotates the queries in place, and puts the keys and values in their slots."""
    kv_heads, head_dim = cache.shape[2:]
    query_norm, key_norm = (norm.weight for norm in head_norms) if head_norms else (None, None)
    block_heads = 8
    _rotate_and_store[len(qkv), triton.cdiv(qkv.shape[1], block_heads)](
        qkv,
        rows.positions,
        rows.addresses,
        rows.splits,
        cache[0],
        cache[1],
        *rotary,
        query_norm,
        key_norm,
        head_norms[0].epsilon if head_norms else 0.0,
        HEADS=qkv.shape[1] - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
    )


@jit
def _add_rms_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(residual + at, live, 0.0) + tl.load(delta + at, live, 0.0).to(tl.float32)
    tl.store(residual + at, x, live)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(out + at, x * tl.load(weight + columns, live).to(tl.float32), live)


@jit
def _gated_silu(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, live, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, live)


@jit
def _rotate_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    addresses: tl.tensor,
    splits: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    within = dims < HALF
    live = within & (head < HEADS + 2 * KV_HEADS) & (tl.load(splits + row) > 0)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + dims
    raw_low, raw_high = tl.load(source, live, 0.0), tl.load(source + HALF, live, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + epsilon)
        low *= scale * _either(is_query, query_norm + dims, key_norm + dims, within)
        high *= scale * _either(is_query, query_norm + HALF + dims, key_norm + HALF + dims, within)
    angle = tl.load(positions + row).to(tl.int64) * 2 * HALF + dims
    cos, sin = tl.load(cosines + angle, within, 0.0), tl.load(sines + angle, within, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin

    key = (tl.load(addresses + row).to(tl.int64) * KV_HEADS + head - HEADS) * 2 * HALF + dims
    _store_halves(source, low, high, live & is_query, HALF)
    _store_halves(keys + key, low, high, live & ~is_query & ~is_value, HALF)
    _store_halves(values + key - KV_HEADS * 2 * HALF, raw_low, raw_high, live & is_value, HALF)


@jit
def _either(choose: tl.tensor, first: tl.tensor, second: tl.tensor, live: tl.tensor) -> tl.tensor:
    one, other = tl.load(first, live, 0.0), tl.load(second, live, 0.0)
    return tl.where(choose, one.to(tl.float32), other.to(tl.float32))


@jit
def _store_halves(
    to: tl.tensor, low: tl.tensor, high: tl.tensor, live: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(to, low, live)
    tl.store(to + HALF, high, live)
