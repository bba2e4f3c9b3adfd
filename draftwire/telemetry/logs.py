"""A service's log: one JSON object a line, or for a terminal, the same fields as text."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

from draftwire.telemetry import stderr

PACKAGES = ("draftwire", "draftwire_cli", "verifier_svc", "drafter_svc")
# Where transformers warns, as a tokenizer loads, that its tokens may be wrong.
TOKENIZER_LOGS = (
    "transformers.tokenization_utils_tokenizers",
    "transformers.models.auto.tokenization_auto",
)
# Where OpenTelemetry warns of a malformed header, and quotes it.
HEADER_LOGS = ("opentelemetry.baggage", "opentelemetry.propagators", "opentelemetry.trace.span")


class Lines(logging.Formatter):
    """A record's own fields are given as `extra={"fields": {...}}`."""

    def __init__(self, role: str, *, as_json: bool) -> None:
        super().__init__()
        self._role, self._as_json = role, as_json

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "service": f"draftwire-{self._role}",
            "level": record.levelname,
            "message": record.getMessage(),
        }
        fields = getattr(record, "fields", {})
        error = record.exc_info[1] if record.exc_info else None
        failure = {"exception": _without_messages(error)} if error else {}
        if self._as_json:
            return json.dumps(head | fields | failure)
        line = " ".join([*head.values(), *(f"{name}={value}" for name, value in fields.items())])
        return "\n".join([line.encode("unicode_escape").decode(), *failure.values()])


def _without_messages(error: BaseException) -> str:
    """The traceback of an error and of its cause. A message might quote a request."""
    own = "".join([*traceback.format_tb(error.__traceback__), type(error).__name__])
    return f"{_without_messages(error.__cause__)}\n{own}" if error.__cause__ else own


def start_logging(role: str, level: int) -> None:
    stderr.make_lossy()
    handler = logging.StreamHandler()
    handler.setFormatter(Lines(role, as_json=not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.captureWarnings(True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(level)
    for name in HEADER_LOGS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    for log in map(logging.getLogger, TOKENIZER_LOGS):
        log.setLevel(logging.WARNING)
        log.handlers, log.propagate = [handler], False
