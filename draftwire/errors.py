"""The failures that have a cause worth telling a user, in one line."""

import grpc


class DraftwireError(Exception):
    """The base of all our errors."""


class RequestError(DraftwireError):
    """A request was refused or failed. `code` is its gRPC status."""

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    ) -> None:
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


def internal_error(error: BaseException) -> RequestError:
    """Names only its type, since an exception's own text may quote the request."""
    cause = f"the verifier failed on this request, with {type(error).__name__}"
    return RequestError(cause, grpc.StatusCode.INTERNAL)


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
