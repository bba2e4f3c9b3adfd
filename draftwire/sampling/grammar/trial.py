"""A script: compiles the grammar on its standard input, and prints what is wrong with it, if so.

llguidance recurses through a schema's references, and a long chain of them overflows the stack
and ends the process. So a client's grammar is first tried here, on a far smaller stack than a
service's threads have. It is run by its path, which spares it the package's imports.
"""

import sys
import threading

from llguidance import LLMatcher

STACK_BYTES = 1 << 20


def _report() -> None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(messages[0].encode() if failed else b"")


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_report).start()
