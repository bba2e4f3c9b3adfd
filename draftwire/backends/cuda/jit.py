"""Triton, which has no type information of its own."""

from collections.abc import Callable
from typing import Any

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

__all__ = ["jit", "jit_for_any", "tl", "triton"]

Decorator = Callable[[Callable[..., Any]], Any]

jit: Decorator = triton.jit


def jit_for_any(*integers: str) -> Decorator:
    """Compiles one kernel for all values of these arguments, not one for each kind of value."""
    decorator: Decorator = triton.jit(do_not_specialize=integers)
    return decorator
