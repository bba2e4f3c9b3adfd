"""A service's log: one JSON object a line, or for a terminal, the same fields as text."""

import json
import logging
import sys
from datetime import UTC, datetime

PACKAGES = ("draftwire", "draftwire_cli", "verifier_svc", "drafter_svc")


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
        failure = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            return json.dumps(head | fields | failure)
        line = " ".join([*head.values(), *(f"{name}={value}" for name, value in fields.items())])
        return "\n".join([line.encode("unicode_escape").decode(), *failure.values()])


def start_logging(role: str, level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Lines(role, as_json=not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.captureWarnings(True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(level)
