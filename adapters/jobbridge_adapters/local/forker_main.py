"""The forker: a program that starts what it is sent, each as a child subreaper in a new session.

Its standard input is a packet socket. A packet is `(argv, cwd, env)`, marshalled, with the child's
three standard descriptors attached. Being small is its purpose, so it imports next to nothing.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket
import ctypes
import marshal
import os
import select
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_prctl, _ON = ctypes.CDLL(None).prctl, ctypes.c_ulong(1)


def main(largest: int, idle_for: float) -> None:
    # Ignored and blocked signals outlive exec, and a shell can't undo either.
    for number in range(1, 32):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody wants the children's statuses.
    line = _socket.socket(fileno=0)
    line.send(b"ready")
    while True:
        if not select.select([0], [], [], idle_for)[0]:
            # From now on a send fails, and what was sent before is still read.
            line.shutdown(_socket.SHUT_RD)
        packet, rights, _, _ = line.recvmsg(largest, 64, _socket.MSG_CMSG_CLOEXEC)
        if not packet:
            return
        descriptors = memoryview(rights[0][2]).cast("i").tolist()
        argv, cwd, env = marshal.loads(packet)
        if _fork() == 0:
            _become(argv, cwd, env, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork() -> int:
    while True:
        try:
            return os.fork()
        except OSError:  # At the limit on processes. The sender counts on this one.
            time.sleep(0.1)


def _become(argv: list[bytes], cwd: bytes, env: dict[bytes, bytes], descriptors: list[int]) -> None:
    try:
        for standard, descriptor in enumerate(descriptors):
            os.dup2(descriptor, standard)
        os.setsid()
        os.chdir(cwd)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _prctl(_PR_SET_CHILD_SUBREAPER, _ON)
        os.execve(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(2, f"jobbridge: the job can't be started: {error}\n".encode(errors="replace"))
    finally:
        os._exit(125)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
