"""How a client carries a call over to another replica."""

import time
from dataclasses import replace

import grpc

from draftwire.errors import RequestError
from draftwire.protocol.generation import Chunk, Request

PAUSES = (0, 0.1, 0.2, 0.4, 0.8)  # seconds before each further try, since the last chunk
UNHEALTHY = "backend unhealthy"  # gRPC's words for replicas whose health is NOT_SERVING
# A server that is stopping cancels the calls that it has not yet taken.
RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def failure_of(error: grpc.RpcError) -> RequestError:
    details = error.details() or error.code().name
    if UNHEALTHY in details:
        details = "the verifier is still loading its model, or is shutting down"
    return RequestError(details, error.code())


class Failover:
    """Follows one stream. All its tries share one deadline."""

    def __init__(self, request: Request, timeout: float | None) -> None:
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._received = {index: list(each) for index, each in enumerate(request.resume)}
        self._failures: list[RequestError] = []
        self._fingerprint, self.unfinished = "", request.samples

    def rest(self) -> Request:
        """The request for what has not come yet."""
        samples = range(self._request.samples if self._received else 0)
        return replace(self._request, resume=[self._received.get(each, ()) for each in samples])

    def time_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def take(self, chunk: Chunk, fingerprint: str) -> Chunk:
        """Only a stream's first chunk comes with the fingerprint of its model."""
        self._fingerprint = self._fingerprint or fingerprint
        if fingerprint not in ("", self._fingerprint):
            raise RequestError(
                "the stream broke, and the replica that took it over serves another model",
                grpc.StatusCode.FAILED_PRECONDITION,
            )
        self._received.setdefault(chunk.sample_index, []).extend(chunk.token_ids)
        self.unfinished -= bool(chunk.finish_reason)
        self._failures.clear()
        return chunk

    def pause_after(self, error: grpc.RpcError) -> float:
        """Seconds until the next try. If there is to be none, it raises what first went wrong."""
        if not self.unfinished:  # only the status was lost
            return 0
        if error.code() not in RETRIED:
            raise failure_of(error) from None
        self._failures.append(failure_of(error))
        tries, left = len(self._failures), self.time_left()
        if tries > len(PAUSES):
            raise self._failures[0] from None
        # Near the deadline the tries come sooner. Past it, the next fails as DEADLINE_EXCEEDED.
        return PAUSES[tries - 1] if left is None else max(0, min(PAUSES[tries - 1], left / 2))
