"""Hands a burst of launches to a small process of its own, on Linux.

Only a process itself can become a subreaper, so starting a runner takes a full fork. That costs
more than all the rest of a short job, and grows with the program that holds the client.
"""

import marshal
import os
import re
import socket
import subprocess
import sys
import threading
from array import array
from collections.abc import Sequence
from contextlib import suppress

LARGEST = 100_000
"""Bytes of a request. No exec is refused for a size below this."""
IDLE_FOR = 0.5

_PROGRAM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "forker_main.py")
_INHERITED = re.compile(rb"\n(?:Umask|[UG]id|Groups|Cap...|NoNewPrivs|Cpus_allowed):.*")


class Forker:
    """It ends by itself, when idle or when this process has ended."""

    def __init__(self) -> None:
        self.gone = self._ready = False
        self._inherited = _inheritance()
        self._lock = threading.Lock()
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.setblocking(False)
        try:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", _PROGRAM, str(LARGEST), str(IDLE_FOR)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            threading.Thread(target=self._bury, args=[process], name="forker", daemon=True).start()
        except BaseException:
            self._line.close()
            raise

    def start(
        self, argv: Sequence[str], cwd: str, env: dict[bytes, bytes], standard: Sequence[int]
    ) -> bool:
        """Returns at once. False means that nothing was or will be started.

        The descriptors stay open on their way, and with them any lock. What may well fail is left
        to the caller, who can then say why.
        """
        arguments, entries = [*map(os.fsencode, argv)], [*map(b"=".join, env.items())]
        packet = marshal.dumps((os.fsencode(cwd), arguments, entries))
        would_be_cut = b"\0" in b"".join(arguments + entries) or b"=" in b"".join(env)
        if len(packet) > LARGEST or would_be_cut or not os.access(cwd, os.X_OK):
            return False
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", standard))
        with self._lock, suppress(OSError):  # It isn't ready yet, is far behind, or has retired.
            if _inheritance() != self._inherited:
                return False
            self._ready = self._ready or bool(self._line.recv(16))
            self._line.sendmsg([packet], [rights], socket.MSG_NOSIGNAL)
            return True
        return False

    def _bury(self, process: subprocess.Popen[bytes]) -> None:
        process.wait()
        with self._lock:
            self._line.close()
            self.gone = True


def _inheritance() -> tuple[object, ...]:
    """What a child would take from this process now. The forker's is from when it began."""
    priority = os.getpriority(os.PRIO_PROCESS, os.getpid())
    return _INHERITED.findall(_read("/proc/self/status")), _read("/proc/self/limits"), priority


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(1 << 16)
