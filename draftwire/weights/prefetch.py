"""Reads a checkpoint's shards into the page cache side by side, ahead of the loader."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from draftwire.serving.cgroups import available_memory

AT_ONCE = 8  # files that are read, or downloaded


def prefetch(files: list[Path]) -> None:
    """Returns at once. Half of the memory is left, or the weights would evict what was read."""
    room, threads = available_memory() // 2, ThreadPoolExecutor(AT_ONCE, "prefetch")
    for file, end in zip(files, accumulate(each.stat().st_size for each in files), strict=True):
        if files[1:] and end <= room:
            threads.submit(_read, file)
    threads.shutdown(wait=False)


def _read(file: Path) -> None:
    """The loader reports a file that cannot be read."""
    with suppress(OSError), file.open("rb") as source, open(os.devnull, "wb") as sink:
        while os.sendfile(sink.fileno(), source.fileno(), None, 1 << 26):  # which copies nothing
            pass
