"""The limit on open files, of which each connection is one."""

import asyncio
import logging
import os
import resource
from contextlib import suppress
from typing import NoReturn

log = logging.getLogger(__name__)

MOST_FILES = 1 << 20
LOOK_SECONDS, QUIET_SECONDS = 1, 60


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, MOST_FILES)
    with suppress(ValueError, OSError):  # macOS takes less than its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


async def watch_open_files() -> NoReturn:
    """Neither gRPC nor uvloop says why it turns connections away."""
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            log.warning("new connections fail: %s (ulimit -n is %d)", error.strerror, limit)
            await asyncio.sleep(QUIET_SECONDS)
