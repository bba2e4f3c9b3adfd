"""What a step of the target takes on this machine, learned from the steps that it runs."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import nnls  # type: ignore[import-untyped]  # it ships no stubs

# The row counts at which the curve may steepen.
BENDS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024])
MEMORY = 0.998  # for each step
RIDGE = 1e-3
FIRST_FITS, REFIT_EVERY = 8, 64  # steps; a fit takes milliseconds
MOST_UNINFORMED = 256  # steps
STALL = 2.0  # an early pass that is so much quicker than the curve shows that another stalled
MOST_DRIFT = 1.0  # the sum of relative errors that calls for a fit sooner


class Costs:
    """Seconds, as a sum of terms that are never negative, and so convex in the rows.

    The terms are a constant, the context that is read, the context that each row attends to, and
    the rows beyond each bend. Where nothing has been seen, the curve goes on as it was.
    """

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        terms = 3 + len(BENDS)
        self._products, self._sums = np.zeros((terms, terms)), np.zeros(terms)
        self._weights, self._drift = np.zeros(terms), 0.0
        self.steps = self._plain_steps = 0

    @property
    def knows_plain_decoding(self) -> bool:
        """It takes two steps of it, since one may stall. Under some traffic there is none."""
        return self._plain_steps >= 2 or self.steps >= MOST_UNINFORMED

    def seconds(self, rows: ArrayLike, sequences: float, context: float) -> NDArray[np.float64]:
        """`context` is the mean length of the sequences."""
        (fixed, read, attended), slopes = self._weights[:3], self._weights[3:]
        linear = fixed + context * (read * sequences + attended * np.asarray(rows))
        return np.asarray(linear + _beyond_bends(rows) @ slopes)

    def record(self, rows: int, sequences: int, context: float, seconds: float) -> None:
        # Errors are relative to the time taken, so that a stalled step has a bounded say.
        terms = np.array([1, context * sequences, context * rows, *_beyond_bends(rows)]) / seconds
        is_early = 2 <= self.steps < FIRST_FITS
        if is_early and rows > sequences and terms @ self._weights > STALL:
            self._forget()
        self._products = MEMORY * self._products + np.outer(terms, terms)
        self._sums = MEMORY * self._sums + terms
        self.steps += 1
        self._plain_steps += rows == sequences
        self._drift += terms @ self._weights - 1
        if self.steps < FIRST_FITS or not self.steps % REFIT_EVERY or abs(self._drift) > MOST_DRIFT:
            self._fit()

    def _fit(self) -> None:
        """Non-negative least squares, from the normal equations, with a ridge."""
        scales = np.sqrt(self._products.diagonal()).clip(1e-30)
        ridge = np.diag([1e-9, *[RIDGE] * (len(scales) - 1)])  # the constant is free of it
        lower = np.linalg.cholesky(self._products / np.outer(scales, scales) + ridge)
        fitted, _ = nnls(lower.T, np.linalg.solve(lower, self._sums / scales))
        self._weights, self._drift = fitted / scales, 0.0


def _beyond_bends(rows: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(np.subtract.outer(rows, BENDS), float).clip(0)
