"""Blocking and async clients of a verifier."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import grpc
from opentelemetry import propagate

from draftwire.client.failover import Failover, failure_of
from draftwire.errors import RequestError, require
from draftwire.protocol.generation import Chunk, Completion, ModelInfo, Request
from draftwire.protocol.wire.generation import (
    decode_chunk,
    decode_model_info,
    encode_detokenize,
    encode_request,
    encode_tokenize,
)
from draftwire.serving.channels import BALANCING, async_channel, blocking_channel
from draftwire.serving.secret import Secret, metadata_of
from draftwire.serving.tls import Tls
from draftwire.v1.generation_pb2 import GetModelInfoRequest
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
# The logprobs of a long prompt come in one message, beyond gRPC's usual 4 MiB.
_OPTIONS = (*BALANCING, ("grpc.max_receive_message_length", -1))


class Client:
    """A blocking client, which threads may share. Failures raise RequestError.

    `address` is any gRPC target. If it stands for several replicas, they take calls in turn, and
    a stream whose replica dies goes on at another.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._key, self._is_closed = _key(api_key), False
        self._channel = blocking_channel(address, tls, _OPTIONS)
        self._stub = GenerationServiceStub(self._channel)

    def stream(self, request: Request, *, timeout: float | None = None) -> Generator[Chunk]:
        """Yields the answer as it is made. Closing the generator cancels the request."""
        failover, metadata = Failover(request, timeout), self._key + _trace()
        while failover.unfinished:
            if self._is_closed:
                raise RequestError("the client was closed", grpc.StatusCode.CANCELLED)
            rest = encode_request(failover.rest())
            call = self._stub.Generate(rest, timeout=failover.time_left(), metadata=metadata)
            try:
                for message in call:
                    yield failover.take(decode_chunk(message), message.model_fingerprint)
                return
            except grpc.RpcError as error:
                time.sleep(failover.pause_after(error))
            finally:
                call.cancel()

    def generate(self, request: Request, *, timeout: float | None = None) -> Completion:
        return _only(self.generate_all(_one_sample(request), timeout=timeout))

    def generate_all(self, request: Request, *, timeout: float | None = None) -> list[Completion]:
        """One answer for each of the request's samples."""
        return Completion.join_all(self.stream(request, timeout=timeout))

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _failures():
            return decode_model_info(
                self._stub.GetModelInfo(GetModelInfoRequest(), timeout=timeout, metadata=self._key)
            )

    def tokenize(
        self,
        prompt: str | Request,
        *,
        add_special_tokens: bool = True,
        timeout: float | None = None,
    ) -> tuple[int, ...]:
        """The tokens that the model would be given. `add_special_tokens` is for a plain text."""
        message = encode_tokenize(prompt, add_special_tokens=add_special_tokens)
        with _failures():
            reply = self._stub.Tokenize(message, timeout=timeout, metadata=self._key)
        return tuple(reply.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Special tokens appear by their names."""
        message = encode_detokenize(token_ids)
        with _failures():
            return self._stub.Detokenize(message, timeout=timeout, metadata=self._key).text

    def close(self) -> None:
        self._is_closed = True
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
        self._key, self._is_closed = _key(api_key), False
        self._channel = async_channel(address, tls, _OPTIONS)
        self._stub = GenerationServiceStub(self._channel)

    async def stream(
        self,
        request: Request,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> AsyncGenerator[Chunk]:
        """Yields the answer as it is made. Closing the generator cancels the request."""
        failover, metadata = Failover(request, timeout), self._key + _trace()
        while failover.unfinished:
            if self._is_closed:
                raise RequestError("the client was closed", grpc.StatusCode.CANCELLED)
            rest = encode_request(failover.rest())
            call = self._stub.Generate(rest, timeout=failover.time_left(), metadata=metadata)
            try:
                async for message in call:
                    yield failover.take(decode_chunk(message), message.model_fingerprint)
                return
            except grpc.RpcError as error:
                await asyncio.sleep(failover.pause_after(error))
            finally:
                call.cancel()

    async def generate(
        self,
        request: Request,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> Completion:
        return _only(await self.generate_all(_one_sample(request), timeout=timeout))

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

    async def tokenize(
        self,
        prompt: str | Request,
        *,
        add_special_tokens: bool = True,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> tuple[int, ...]:
        """The tokens that the model would be given. `add_special_tokens` is for a plain text."""
        message = encode_tokenize(prompt, add_special_tokens=add_special_tokens)
        with _failures():
            reply = await self._stub.Tokenize(message, timeout=timeout, metadata=self._key)
        return tuple(reply.token_ids)

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - a gRPC deadline, which the server sees
    ) -> str:
        """Special tokens appear by their names."""
        message = encode_detokenize(token_ids)
        with _failures():
            reply = await self._stub.Detokenize(message, timeout=timeout, metadata=self._key)
        return reply.text

    async def close(self) -> None:
        self._is_closed = True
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


def _only(answers: list[Completion]) -> Completion:
    if not answers:
        raise RequestError("the answer in resume is whole, and has no tokens left")
    return answers[0]


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise failure_of(error) from None
