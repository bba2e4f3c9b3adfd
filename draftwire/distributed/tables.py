"""The embedding and the head, where each rank has the rows of some tokens."""

from collections.abc import Callable

from torch import Tensor

from draftwire.distributed.group import Group
from draftwire.distributed.sharding import vocabulary_of


def embed(
    group: Group, vocab_size: int, tokens: Tensor, rows: Callable[[Tensor], Tensor]
) -> Tensor:
    """`rows` reads this rank's table. A CUDA graph can hold this."""
    own = vocabulary_of(vocab_size, group.rank.index, group.rank.count)
    found = rows((tokens - own.start).clamp(0, len(own) - 1))
    found.masked_fill_((tokens // len(own) != group.rank.index)[:, None], 0)
    group.all_reduce(found)
    return found


def join_logits(group: Group, vocab_size: int, own: Tensor) -> Tensor:
    """Rank 0 gets [rows, vocab], and the others no rows."""
    parts = group.gather(own) if len(own) else []
    logits = own.new_empty((len(own) if parts else 0, vocab_size))
    for index, part in enumerate(parts):
        tokens = vocabulary_of(vocab_size, index, len(parts))
        logits[:, tokens.start : tokens.stop] = part
    return logits
