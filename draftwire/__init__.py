"""The Draftwire client. The names below are the whole public Python API."""

from draftwire.client import AsyncClient, Client
from draftwire.errors import DraftwireError, RequestError
from draftwire.generation import Chunk, Completion, FinishReason, Message, Request, Usage
from draftwire.sampling import Sampling

__all__ = [
    "AsyncClient",
    "Chunk",
    "Client",
    "Completion",
    "DraftwireError",
    "FinishReason",
    "Message",
    "Request",
    "RequestError",
    "Sampling",
    "Usage",
]
