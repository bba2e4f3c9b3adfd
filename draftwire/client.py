"""Blocking and async clients of a verifier."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Self

import grpc
from opentelemetry import propagate

from draftwire.channels import async_channel, blocking_channel
from draftwire.errors import RequestError, require
from draftwire.generation import Chunk, Completion, ModelInfo, Request
from draftwire.secret import Secret, metadata_of
from draftwire.tls import Tls
from draftwire.v1.generation_pb2 import GetModelInfoRequest
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub
from draftwire.wire.generation import decode_chunk, decode_model_info, encode_request

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """A blocking client, which threads may share. Failures raise RequestError."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._key = _key(api_key)
        self._channel = blocking_channel(address, tls)
        self._stub = GenerationServiceStub(self._channel)

    def stream(self, request: Request, *, timeout: float | None = None) -> Generator[Chunk]:
        """Yields the answer as it is made. Closing the generator cancels the request."""
        call = self._stub.Generate(
            encode_request(request), timeout=timeout, metadata=self._key + _trace()
        )
        try:
            with _failures():
                yield from map(decode_chunk, call)
        finally:
            call.cancel()

    def generate(self, request: Request, *, timeout: float | None = None) -> Completion:
        return self.generate_all(_one_sample(request), timeout=timeout)[0]

    def generate_all(self, request: Request, *, timeout: float | None = None) -> list[Completion]:
        """One answer for each of the request's samples."""
        return Completion.join_all(self.stream(request, timeout=timeout))

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _failures():
            return decode_model_info(
                self._stub.GetModelInfo(GetModelInfoRequest(), timeout=timeout, metadata=self._key)
            )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The same for asyncio. Make it inside the event loop that uses it."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._key = _key(api_key)
        self._channel = async_channel(address, tls)
        self._stub = GenerationServiceStub(self._channel)

    async def stream(
        self,
        request: Request,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> AsyncGenerator[Chunk]:
        """Yields the answer as it is made. Closing the generator cancels the request."""
        call = self._stub.Generate(
            encode_request(request), timeout=timeout, metadata=self._key + _trace()
        )
        try:
            with _failures():
                async for message in call:
                    yield decode_chunk(message)
        finally:
            call.cancel()

    async def generate(
        self,
        request: Request,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> Completion:
        return (await self.generate_all(_one_sample(request), timeout=timeout))[0]

    async def generate_all(
        self,
        request: Request,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> list[Completion]:
        """One answer for each of the request's samples."""
        return Completion.join_all([chunk async for chunk in self.stream(request, timeout=timeout)])

    async def model_info(
        self,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> ModelInfo:
        with _failures():
            call = self._stub.GetModelInfo(
                GetModelInfoRequest(), timeout=timeout, metadata=self._key
            )
            return decode_model_info(await call)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _key(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return metadata_of(Secret("api_key", api_key) if api_key else None)


def _trace() -> tuple[tuple[str, str], ...]:
    """The headers by which the verifier continues the caller's current span, if there is one."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return tuple((name.lower(), value) for name, value in headers.items())


def _one_sample(request: Request) -> Request:
    require("samples", request.samples, request.samples == 1, "1 unless you call generate_all")
    return request


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise RequestError(error.details() or error.code().name, error.code()) from None
