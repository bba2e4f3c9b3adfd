"""Blocking and async clients of a verifier."""

from collections.abc import AsyncGenerator, Generator
from typing import Self

import grpc

from draftwire.errors import RequestError
from draftwire.generation import Chunk, Completion, Request
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub
from draftwire.wire.generation import decode_chunk, encode_request

DEFAULT_ADDRESS = "127.0.0.1:50051"
# gRPC would otherwise send even loopback traffic to the environment's http_proxy.
CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0),)


class Client:
    """A blocking client, which threads may share. Failures raise RequestError."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = GenerationServiceStub(self._channel)

    def stream(self, request: Request, *, timeout: float | None = None) -> Generator[Chunk]:
        """Yields the answer as it is made. Closing the generator cancels the request."""
        call = self._stub.Generate(encode_request(request), timeout=timeout)
        try:
            yield from map(decode_chunk, call)
        except grpc.RpcError as error:
            raise _failure(error) from None
        finally:
            call.cancel()

    def generate(self, request: Request, *, timeout: float | None = None) -> Completion:
        return Completion.join(list(self.stream(request, timeout=timeout)))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The same for asyncio. Make it inside the event loop that uses it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = GenerationServiceStub(self._channel)

    async def stream(
        self,
        request: Request,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> AsyncGenerator[Chunk]:
        """Yields the answer as it is made. Closing the generator cancels the request."""
        call = self._stub.Generate(encode_request(request), timeout=timeout)
        try:
            async for message in call:
                yield decode_chunk(message)
        except grpc.RpcError as error:
            raise _failure(error) from None
        finally:
            call.cancel()

    async def generate(
        self,
        request: Request,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> Completion:
        return Completion.join([chunk async for chunk in self.stream(request, timeout=timeout)])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _failure(error: grpc.RpcError) -> RequestError:
    return RequestError(error.details() or error.code().name, error.code())
