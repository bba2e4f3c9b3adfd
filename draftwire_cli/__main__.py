"""The entry point. It imports the rest late, so that even an early Ctrl-C is quiet."""

import os
import signal
import sys


def main() -> None:
    # Read when these libraries load, here and in our children. They would print beside our errors.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    _fill_closed_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        from draftwire_cli.app import run

        sys.exit(run())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _fill_closed_streams() -> None:
    """Or the next socket would take such a descriptor, and get what libraries write to it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="backslashreplace")


if __name__ == "__main__":
    main()
