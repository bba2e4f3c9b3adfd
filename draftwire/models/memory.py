"""Sizes the KV cache from the memory that is free."""

from draftwire.cache.pages import pages_for
from draftwire.cache.span import PAGE_SIZE
from draftwire.errors import StartupError
from draftwire.settings import MEMORY_FRACTION, ModelSettings


def plan_memory(
    settings: ModelSettings,
    *,
    model_context: int,
    needed: int,
    page_bytes: int,
    available: int,
    default_limit: int | None = None,
) -> tuple[int, int]:
    """The number of KV pages, and the context limit. One sequence of that length always fits.

    `needed` is the bytes of weights and working buffers that are still to be allocated.
    `default_limit` bounds the KV's bytes unless --memory-fraction is given.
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
    room = int((available - needed) * (settings.memory_fraction or MEMORY_FRACTION))
    if default_limit and not settings.memory_fraction:
        room = min(room, default_limit)
    pages = room // page_bytes
    if pages < pages_for(settings.max_context or 1):
        raise StartupError(
            f"--memory-fraction holds the KV of {pages * PAGE_SIZE} tokens,"
            f" and a sequence may have {context}: raise it, or lower --max-context"
        )
    return min(pages, settings.max_batch * pages_for(context)), min(context, pages * PAGE_SIZE)
