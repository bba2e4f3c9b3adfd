"""A head's paged KV, and attention over it in plain torch, on either device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from draftwire.cache.span import Span, addresses


class Rows:
    """One pass's rows, and where their KV goes."""

    def __init__(self, spans: Sequence[Span], rotary: nn.Module, device: torch.device) -> None:
        self.spans, self._device = spans, device
        self.tokens = torch.tensor([token for span in spans for token in span.tokens])
        positions = torch.tensor([at for span in spans for at in span.positions], device=device)
        contexts = [addresses(span.pages, range(span.slots.stop)) for span in spans]
        self._contexts = [torch.from_numpy(each).to(device) for each in contexts]
        # The rows of a span take the last slots of its context.
        own = zip(self._contexts, spans, strict=True)
        self._addresses = torch.cat([each[-len(span.tokens) :] for each, span in own])
        self._masks: dict[tuple[int, bool], list[Tensor]] = {}
        cos, sin = rotary(torch.empty(0, device=device), positions[None])
        self._cos, self._sin = cos[0, :, None], sin[0, :, None]

    def turn(self, x: Tensor) -> Tensor:
        """Applies RoPE to [rows, heads, head_dim], or to the first part of each head."""
        half = self._cos.shape[-1] // 2
        low, high, rest = x.tensor_split([half, 2 * half], -1)
        turned = torch.cat([low, high], -1) * self._cos + torch.cat([-high, low], -1) * self._sin
        return torch.cat([turned, rest], -1)

    def store(self, cache: Tensor, keys: Tensor, values: Tensor) -> None:
        """`cache` is one layer's, [2, slots, kv_heads, head_dim]."""
        cache[:, self._addresses] = torch.stack([keys, values]).to(cache.dtype)

    def attend(self, cache: Tensor, queries: Tensor, *, window: int, causal: bool) -> Tensor:
        """From [rows, heads, head_dim] to [rows, heads * head_dim], once the rows are stored."""
        parts = queries.to(cache.dtype).split_with_sizes([len(span.tokens) for span in self.spans])
        if (window, causal) not in self._masks:
            self._masks[window, causal] = self._make_masks(window, causal)
        mixed, masks = [], self._masks[window, causal]
        for part, context, mask in zip(parts, self._contexts, masks, strict=True):
            keys, values = cache.index_select(1, context).transpose(1, 2)[:, None]
            query = part.transpose(0, 1)[None]
            out = scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
            mixed.append(out[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed).float()

    def _make_masks(self, window: int, causal: bool) -> list[Tensor]:
        """As heads are trained, a node's window is that of the last committed row."""
        masks = []
        for span, context in zip(self.spans, self._contexts, strict=True):
            last = np.minimum(span.positions, span.committed - 1)[:, None]
            slots = np.arange(len(context))
            mask = (slots <= last) & (slots > last - (window or len(slots)))
            for row, branch in enumerate(span.branches, len(mask) - len(span.branches)):
                mask[row, [*branch] if causal else slice(span.committed, None)] = True
            masks.append(torch.from_numpy(mask).to(self._device))
        return masks
