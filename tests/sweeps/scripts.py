"""Programs that these tests run."""

import sys
from textwrap import dedent
from unittest import mock

GATED = "until [ -e go ]; do sleep 0.02; done"


def start_python(sandbox, source, *arguments):
    """One that uses the client, in a process that a test can kill."""
    with mock.patch.object(sandbox, "program", [sys.executable, "-u", "-c", dedent(source)]):
        return sandbox.start(*arguments)
