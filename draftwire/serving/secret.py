"""An API key or a drafter's token, which travels as `authorization: Bearer ...`."""

import re
from dataclasses import dataclass, field
from hashlib import sha256
from hmac import compare_digest

from draftwire.errors import StartupError

HEADER = "authorization"


@dataclass(frozen=True)
class Secret:
    name: str  # what to call it in an error
    text: str = field(repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch("[!-~]+", self.text):
            raise StartupError(f"{self.name} must be one word of printable ASCII")

    @property
    def refusal(self) -> str:
        return f"{self.name} is missing or wrong: send it as `authorization: Bearer ...`"

    def admits(self, header: str) -> bool:
        """Digests are compared, so that the time does not even show the secret's length."""
        scheme, _, given = header.partition(" ")
        ours, theirs = (sha256(ascii(each).encode()) for each in (self.text, given.strip()))
        return compare_digest(ours.digest(), theirs.digest()) and scheme.lower() == "bearer"


def metadata_of(secret: Secret | None) -> tuple[tuple[str, str], ...]:
    return ((HEADER, f"Bearer {secret.text}"),) if secret else ()
