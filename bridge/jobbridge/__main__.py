"""The `jobbridge` program."""

import gc
import os
import sys
import warnings
from contextlib import suppress


def main() -> None:
    # Start-up makes many objects and little garbage, and a collection would take some 10 ms.
    gc.set_threshold(20_000)
    if not sys.warnoptions:  # An SDK's news of its own future would end up among our messages.
        warnings.simplefilter("ignore", FutureWarning)
    try:
        _import_msgspec_lightly()
        from jobbridge.faces import cli

        gc.freeze()
        status = cli.main(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            stream.flush()
    # An SDK's exit handlers and threads could otherwise keep the process waiting.
    os._exit(status)


def _import_msgspec_lightly() -> None:
    """msgspec prefers typing_extensions where it is installed. That is a tenth of our start-up,
    for nothing that Python 3.11's own typing lacks."""
    if sys.modules.setdefault("typing_extensions", None) is None:  # type: ignore[arg-type]
        try:
            import msgspec  # noqa: F401
        finally:
            del sys.modules["typing_extensions"]


if __name__ == "__main__":
    main()
