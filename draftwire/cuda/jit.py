"""Triton, which has no type information of its own."""

from collections.abc import Callable
from typing import Any

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

__all__ = ["jit", "tl", "triton"]

jit: Callable[[Callable[..., Any]], Any] = triton.jit
