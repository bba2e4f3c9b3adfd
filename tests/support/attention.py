"""What the nodes of a draft head see, for the attention kernels of either device."""

import torch

from draftwire.backends import reference
from draftwire.cache.kv import Visibility


def head_attention(query, keys, values, committed, depth, layer):
    """For the node at `depth` of a chain that follows so many committed rows."""
    first = max(0, committed - layer.window) if layer.window else 0
    stop = len(keys) if layer.visibility is Visibility.BLOCK else committed + depth
    seen = torch.arange(first, stop)
    return reference.attention(query, keys[seen], values[seen], scale=layer.scale, window=0, cap=0)
