"""What each attention layer states: what it keeps in the cache, and how it reads that."""

from dataclasses import dataclass
from enum import Enum, auto

from draftwire.cache.span import PAGE_SIZE


@dataclass(frozen=True)
class KvShape:
    """Plain keys and values. A backend allocates the layers of one shape together."""

    heads: int
    head_dim: int

    def page_bytes(self, itemsize: int) -> int:
        return 2 * self.heads * self.head_dim * PAGE_SIZE * itemsize


class Visibility(Enum):
    """What a node sees. The last two are how draft heads are trained."""

    CAUSAL = auto()  # what it would if its path were committed
    ANCHORED = auto()  # all of its path, and the window of the last committed token
    BLOCK = auto()  # that window, and all the nodes of its span, which must form a chain


@dataclass(frozen=True)
class Attention:
    heads: int
    kv: KvShape
    scale: float
    window: int = 0  # how many positions a row sees, its own included; 0 for all
    cap: float = 0.0  # the soft cap of the scaled scores; 0 for none
    visibility: Visibility = Visibility.CAUSAL
