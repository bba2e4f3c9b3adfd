"""Sizes the KV cache from the memory that is free, and from what else will need that."""

from collections.abc import Callable
from typing import NamedTuple

from draftwire.cache.plan import Sizes
from draftwire.cache.span import PAGE_SIZE, pages_for
from draftwire.errors import StartupError
from draftwire.settings import MEMORY_FRACTION, ModelSettings

LEAST_SPARE = 2**29  # of a GPU, for what no plan counts: graphs' nodes, and cuBLAS's workspace
PAIR_OVERHEAD = 4 * 10**9  # about what two CUDA contexts, and two models' working buffers, take
HOST_OVERHEAD = 10**9  # and what two processes with torch take
CRAMPED = 6 * 10**9  # with less left, no room is kept for a second draft
FEATURES_HEADROOM = 2**28  # for the copies of hidden states that are on their way to a drafter


class Neighbour(NamedTuple):
    """What is known of the other model of a pair, which may share a GPU."""

    target_bytes: int = 0  # for a draft: the size of its target's weights
    has_loaded: bool = False  # for a target: its draft has taken the memory that it needs
    is_only: bool = False  # no other draft is expected
    aux_layers: tuple[int, ...] = ()  # the hidden states that it asks for


def host_room(left: int) -> int:
    """This and the next two give the KV's bytes where --memory-fraction does not."""
    return int(MEMORY_FRACTION * left)


def draft_room(left: int, *, gpu_memory: int, target_bytes: int) -> int:
    """A draft may load first, so it keeps to a sixteenth of what its target would leave."""
    beside = gpu_memory - target_bytes - PAIR_OVERHEAD
    can_share = target_bytes and beside > 0
    return min(host_room(left), max(beside if can_share else gpu_memory, gpu_memory // 8) // 16)


def target_room(left: int, *, gpu_memory: int, weight_bytes: int, draft: Neighbour) -> int:
    """Unless it is the last to load, it leaves room for a draft of half its size."""
    is_last = draft.has_loaded and (draft.is_only or left < CRAMPED)
    for_draft = 0 if is_last else weight_bytes // 2 + gpu_memory // 8
    return max(host_room(left), left - max(for_draft, left // 10, LEAST_SPARE))


def plan_memory(
    settings: ModelSettings,
    *,
    model_context: int,
    needed: int,
    share: Callable[[int, int], Sizes],
    available: int,
    default_room: Callable[[int], int] = host_room,
) -> tuple[Sizes, int]:
    """The sizes of the pools, and the context limit. One sequence of that length always fits.

    `needed` is the bytes of weights and working buffers that are still to be allocated.
    `share` gives the pools that fit in so many bytes, for such a context.
    """
    context = settings.max_context or model_context
    if context > model_context:
        raise StartupError(
            f"--max-context {context} is beyond the {model_context} tokens of {settings.name}"
        )
    if needed > available:
        raise StartupError(
            f"{settings.name} needs {needed / 1e9:.1f} GB at --dtype {settings.dtype}"
            f" and --max-batch {settings.max_batch}, and {available / 1e9:.1f} GB are free"
        )
    left, fraction = available - needed, settings.memory_fraction
    sizes = share(int(left * fraction) if fraction else default_room(left), context)
    if (pages := sizes.pages) < pages_for(settings.max_context or 1):
        raise StartupError(
            f"--memory-fraction holds the KV of {pages * PAGE_SIZE} tokens,"
            f" and a sequence may have {context}: raise it, or lower --max-context"
            f"{' or --prefill-chunk' if sizes.states else ''}"
        )
    return sizes, min(context, pages * PAGE_SIZE)
