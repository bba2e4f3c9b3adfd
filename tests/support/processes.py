"""The command as a long-lived process, and a proxy that can break its connection."""

import asyncio
import re
import threading
from contextlib import suppress

from tests.support.compose import wait_until
from tests.support.forking import Fork

MAIN = "from draftwire_cli.__main__ import main; main()"
FREE_PORTS = ("--port", 0, "--draft-port", 0, "--http-port", 0)
SMALL_TREES = ("--fixed-budget", "--max-depth", 3, "--max-nodes", 4, "--min-score", 0)


class Service:
    def __init__(self, log, *arguments, code=MAIN):
        self.log, self._code, self._arguments = log, code, [*map(str, arguments)]
        self.start()

    def start(self):
        self.process = Fork(self._code, self._arguments, self.log)

    def logged(self, pattern):
        """Waits for it, and gives the match."""

        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, text := self.log.read_text())
            assert match or not has_ended, text
            return match

        return wait_until(found)

    def ports(self):
        """A verifier's, once it serves."""
        found = self.logged(r'(?s)clients on (\S+) and drafters on (\S+)".*://(\S+)/v1')
        return dict(zip(("--port", "--draft-port", "--http-port"), found.groups(), strict=True))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Proxy:
    """Passes connections on to `target`, each byte `delay` seconds late, or if None, never."""

    def __init__(self, target=None):
        self.target, self.delay, self._writers = target, 0, set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        starting = asyncio.start_server(self._connect, "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [each.transport.abort() for each in self._writers])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()

    async def _connect(self, reader, writer):
        writers = {writer}
        with suppress(OSError):
            if self.target:
                far_reader, far_writer = await asyncio.open_connection(*self.target.split(":"))
                writers.add(far_writer)
                self._writers |= writers
                await asyncio.gather(
                    self._relay(reader, far_writer), self._relay(far_reader, writer)
                )
        self._writers -= writers
        for each in writers:
            each.close()

    async def _relay(self, reader, writer):
        late = asyncio.Queue()

        async def deliver():
            while True:
                due, data = await late.get()
                await asyncio.sleep(due - self._loop.time())
                if not data:
                    return writer.close()
                if not writer.is_closing():
                    writer.write(data)

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                if self.delay is not None:
                    late.put_nowait((self._loop.time() + self.delay, data))
        late.put_nowait((0, b""))
        await delivering
