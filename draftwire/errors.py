"""The failures that have a cause worth telling a user, in one line."""

import re

import grpc

LONGEST_MESSAGE = 2000  # characters. One may quote a request, and gRPC drops a long status.


class DraftwireError(Exception):
    """The base of all our errors."""


class RequestError(DraftwireError):
    """A request was refused or failed. `code` is its gRPC status."""

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    ) -> None:
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[: LONGEST_MESSAGE // 2 - 1]}…{message[-LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        self.code = code


class PromptTooLongError(RequestError):
    """LiteLLM knows this failure by the first words of its message."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"the prompt is too long: {detail}")


class StartupError(DraftwireError):
    """A service cannot run with the options it was given."""


class ProtocolError(DraftwireError):
    """The other end of the Speculate stream broke its rules."""


def require(name: str, value: object, valid: bool, expected: str) -> None:
    """Refuses a field of a request, unless it is valid."""
    if not valid:
        raise RequestError(f"{name} must be {expected}, not {value}")


def reason_of(error: RequestError) -> str:
    """Its message for a log, which must hold no text of the request.

    A message puts such text only in quotes or after a colon, though it may start with "field: ".
    """
    field, colon, rest = str(error).partition(": ")
    gist = field if " " in field else field[:100] + colon + rest.partition(": ")[0]
    return re.sub(r"""(?<!\w)(['"])(\\.|(?!\1).)*\1?""", "…", gist)[:200]


def internal_error(error: BaseException) -> RequestError:
    """Names only its type, since an exception's own text may quote the request."""
    cause = f"the verifier failed on this request, with {type(error).__name__}"
    return RequestError(cause, grpc.StatusCode.INTERNAL)


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
