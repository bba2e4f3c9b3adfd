"""The Draftwire client. The names below are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

from draftwire.errors import DraftwireError, RequestError
from draftwire.protocol.generation import (
    Chunk,
    Completion,
    FinishReason,
    Logprob,
    Message,
    ModelInfo,
    Profile,
    Request,
    Usage,
)
from draftwire.protocol.tools import Tool, ToolCall
from draftwire.sampling.guide import Guide
from draftwire.sampling.settings import Sampling
from draftwire.serving.tls import Tls

if TYPE_CHECKING:
    from draftwire.client import AsyncClient, Client
else:

    def __getattr__(name: str) -> object:
        # The stubs refuse an older grpcio or protobuf, in which the model code can still run.
        if name in ("AsyncClient", "Client"):
            return getattr(import_module("draftwire.client"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AsyncClient",
    "Chunk",
    "Client",
    "Completion",
    "DraftwireError",
    "FinishReason",
    "Guide",
    "Logprob",
    "Message",
    "ModelInfo",
    "Profile",
    "Request",
    "RequestError",
    "Sampling",
    "Tls",
    "Tool",
    "ToolCall",
    "Usage",
]
