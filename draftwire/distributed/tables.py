"""The embedding and the head, where each rank has the rows of some tokens."""

from collections.abc import Callable

from torch import Tensor

from draftwire.distributed.group import Group


def vocabulary_of(vocab_size: int, index: int, count: int) -> range:
    """The tokens in a rank's tables. All have as many, so the last ranks may repeat some."""
    size = -(-vocab_size // count)
    start = min(index * size, vocab_size - size)
    return range(start, start + size)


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
    """Rank 0 gets [rows, vocab], and the others zeros, which they do not use."""
    if not (parts := group.gather(own)):
        return own.new_zeros((len(own), vocab_size))
    logits = own.new_empty((len(own), vocab_size))
    for index, part in enumerate(parts):
        tokens = vocabulary_of(vocab_size, index, len(parts))
        logits[:, tokens.start : tokens.stop] = part
    return logits
