"""Splits a step's time into its phases, for the requests that ask for a profile."""

import time

from draftwire.generation import Profile
from draftwire.model.device import Device
from verifier_svc.drafters import DrafterPool
from verifier_svc.scheduler import Batch


class StepTimer:
    """Made as the step starts. `idle_since` is when the step before was verified."""

    def __init__(
        self, batch: Batch, drafters: DrafterPool, device: Device, idle_since: float
    ) -> None:
        self._sequences = [each for each in batch.decoding if each.request.profile]
        self._device, self._start = device, time.perf_counter()
        seats = drafters.seats() if self._sequences else {}
        self._drafts = {
            each: seat.answer
            for each in batch.decoding
            if (seat := seats.get(each)) and seat.answer
        }
        drafting = max((each.seconds for each in self._drafts.values()), default=0)
        self._idle = self._start - idle_since
        self._drafting = min(drafting, self._idle)

    def forwarded(self) -> None:
        if self._sequences:
            self._device.synchronize()
        self._forwarded = time.perf_counter()

    def verified(self) -> None:
        self.verified_at = time.perf_counter()
        for sequence in self._sequences:
            if sequence.usage.steps:
                draft = self._drafts.get(sequence)
                sequence.profile += Profile(
                    draft_seconds=self._drafting,
                    wire_seconds=self._idle - self._drafting,
                    forward_seconds=self._forwarded - self._start,
                    verify_seconds=self.verified_at - self._forwarded,
                    early_steps=int(bool(draft and draft.assumed)),
                )
