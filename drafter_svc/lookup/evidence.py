"""How much a match says about the next token."""

import math


def chance(uses: int, total: int, length: int) -> float:
    """Of a token that followed `uses` of the `total` earlier matches of this length.

    A short match is weak evidence: it counts for little against tokens not yet seen.
    """
    return uses / (total + 4 / math.pow(length, 1.4))
