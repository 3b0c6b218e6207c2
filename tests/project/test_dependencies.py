"""What the lowest allowed versions must do."""

import subprocess
import sys

FIRST_DECODES = """
import sys, threading, typing, msgspec
sys.setswitchinterval(1e-5)
for _ in range(300):
    text = typing.Annotated[str | None, msgspec.Meta(description="slow to read")]
    inner = msgspec.defstruct("Inner", [(name, text, None) for name in "abcdefgh"])
    outer = msgspec.defstruct("Outer", [("many", list[inner]), ("one", inner | None)])
    together, decoded = threading.Barrier(3), []
    def decode():
        together.wait()
        decoded.append(msgspec.json.decode('{"many": [], "one": {"h": "x"}}', type=outer).one.h)
    threads = [threading.Thread(target=decode) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert decoded == ["x"] * 3
"""


def test_threads_may_decode_a_type_for_the_first_time_at_once():
    assert subprocess.run([sys.executable, "-c", FIRST_DECODES]).returncode == 0
