"""Sends drafters the hidden states or KV of committed tokens. Rejected nodes' never leave."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from draftwire.cache.span import PAGE_SIZE, Run
from draftwire.protocol.speculation import Features, Mode, VerifierEvent
from verifier_svc.speculation.connection import DrafterConnection, DraftState, Stage
from verifier_svc.speculation.prefills import Prefills

if TYPE_CHECKING:
    from torch import Tensor

    from verifier_svc.engine.engine import Engine

CHUNK_BYTES = 1 << 20  # well below gRPC's default limit of 4 MiB a message
PACE_BYTES = 1 << 24  # of prompts, for each step


class Arriving(NamedTuple):
    """Bytes of a copy that is on its way to the host. Whoever encodes them waits for it."""

    wait: Callable[[], memoryview]
    start: int
    end: int

    def __call__(self) -> memoryview:
        return self.wait()[self.start : self.end]


class FeatureFeed:
    """Each call makes one copy on the device, and starts at most one to the host."""

    def __init__(self, engine: "Engine") -> None:
        self._store, self._target = engine.features, engine.target

    def for_trees(self, connection: DrafterConnection) -> list[Features]:
        """All that the drafted sequences lack, and as many ready ones as the pace allows."""
        chosen, rows = {}, self._pace(connection)
        for sequence_id, state in _behind(connection).items():
            if state.stage is Stage.READY:
                if (lag := len(_unsent(state)[1])) > rows:
                    continue
                rows -= lag
            if state.stage is not Stage.PREFILLING:
                chosen[sequence_id] = state
        return self._features(connection, chosen, sys.maxsize)

    def for_prefills(self, connection: DrafterConnection) -> list[Features]:
        """Some of what the others lack."""
        return self._features(connection, _behind(connection), self._pace(connection))

    def _pace(self, connection: DrafterConnection) -> int:
        """Rows of prompts for each step, so that cached ones neither stall it nor pile up."""
        size = connection.row_bytes
        return max(self._target.prefill_chunk, PACE_BYTES // size) if size else 0

    def _features(
        self, connection: DrafterConnection, behind: dict[int, DraftState], most_rows: int
    ) -> list[Features]:
        if not behind:
            return []
        runs, rows = self._read(connection, behind.values(), most_rows)
        for state, (_, slots) in zip(behind.values(), runs, strict=True):
            state.features_end = slots.stop
        sent = {id_: slots for id_, (_, slots) in zip(behind, runs, strict=True) if slots}
        if connection.is_in_process:
            parts = zip(
                sent.items(), rows.split_with_sizes([*map(len, sent.values())]), strict=True
            )
            return [Features(id_, slots.start, own) for (id_, slots), own in parts]
        return [*_chunks(sent, self._store.download(rows), connection.row_bytes)]

    def _read(
        self, connection: DrafterConnection, states: Iterable[DraftState], most_rows: int
    ) -> tuple[list[Run], "Tensor"]:
        """The run of each that goes now, and their rows."""
        if needs := connection.hello.features:
            runs = self._store.after_gaps([*map(_unsent, states)], needs.layers)
            runs = [*_paced(runs, most_rows)]
            return runs, self._store.read(runs, needs.layers)
        kv = self._target.executor.kv_rows
        runs = [*_uncached(states, connection.prefills[Mode.MODEL], most_rows)]
        assert kv, "the target has a format"
        return runs, kv.read(runs)


def messages(events: list[VerifierEvent]) -> Iterator[list[VerifierEvent]]:
    """As few as hold no more than two chunks of features each."""
    message: list[VerifierEvent] = []
    size = 0
    for event in events:
        message.append(event)
        if isinstance(event, Features) and isinstance(event.data, Arriving):
            size += event.data.end - event.data.start
        if size >= CHUNK_BYTES:
            yield message
            message, size = [], 0
    if message:
        yield message


def _behind(connection: DrafterConnection) -> dict[int, DraftState]:
    states = connection.states.items() if connection.row_bytes else ()
    return {sequence_id: state for sequence_id, state in states if state.lacks_features}


def _unsent(state: DraftState) -> Run:
    table = state.sequence.table
    return table.pages, range(state.features_end, table.length)


def _paced(runs: list[Run], rows: int) -> Iterator[Run]:
    for pages, slots in runs:
        yield pages, slots[:rows]
        rows = max(0, rows - len(slots))


def _uncached(states: Iterable[DraftState], mirror: Prefills, rows: int) -> Iterator[Run]:
    """As `_paced`, but a page goes once for all that share it. A copy remakes any that it loses."""
    for state in states:
        sequence, (pages, slots) = state.sequence, _unsent(state)
        if state.stage in (Stage.PREFILLING, Stage.READY):
            cached = len(sequence.tokens) - mirror.unread(sequence)
            slots = range(max(slots.start, cached), slots.stop)[:rows]
            mirror.note_read(sequence.table.keys[: slots.stop // PAGE_SIZE])
        yield pages, slots[:rows]
        rows = max(0, rows - len(slots))


def _chunks(
    sent: dict[int, range], wait: Callable[[], memoryview], row_bytes: int
) -> Iterator[Features]:
    rows, end = max(1, CHUNK_BYTES // row_bytes), 0
    for sequence_id, slots in sent.items():
        for first in slots[::rows]:
            start, end = end, end + min(rows, slots.stop - first) * row_bytes
            yield Features(sequence_id, first, Arriving(wait, start, end))
