"""Real processes that start at once, as forks of one that has imported torch and transformers."""

import multiprocessing
import os
import sys
from contextlib import suppress

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama"]
)


class Fork:
    """As `python -c CODE ARGUMENTS 2> LOG`, with the methods of a Popen."""

    def __init__(self, code, arguments, log):
        log.write_text("")
        self._process = _CONTEXT.Process(target=_run, args=(code, arguments, log, {**os.environ}))
        self._process.start()
        self.pid, self.terminate, self.kill = (
            self._process.pid,
            self._process.terminate,
            self._process.kill,
        )

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "it is still running"
        return self.poll()

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, number)


def _run(code, arguments, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    sys.argv = ["draftwire", *arguments]
    exec(code, {"__name__": "__main__"})
