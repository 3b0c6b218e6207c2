"""The forker: a program that starts what it is sent, each as a child subreaper in a new session.

Its standard input is a packet socket. A packet is the folder, arguments and `NAME=value` entries,
marshalled, with the child's three standard descriptors attached. Being small is its purpose, so it
imports next to nothing. A child has to copy each page that it touches, so all that can be is made
ready before the fork, and the child calls only the C library.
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
_ON = ctypes.c_ulong(1)
_libc = ctypes.PyDLL(None, use_errno=True)
_fork, _setsid, _signal = _libc.fork, _libc.setsid, _libc.signal
_prctl, _execve = _libc.prctl, _libc.execve


def main(largest: int, idle_for: float) -> None:
    # Ignored and blocked signals outlive exec, and a shell can't undo either.
    for number in range(1, 32):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody wants the children's statuses.
    line, null = _socket.socket(fileno=os.dup(0)), os.open(os.devnull, os.O_RDWR)
    line.send(b"ready")
    while True:
        if not select.select([line], [], [], idle_for)[0]:
            # From now on a send fails, and what was sent before is still read.
            line.shutdown(_socket.SHUT_RD)
        packet, rights, _, _ = line.recvmsg(largest, 64)
        if not packet:
            return
        for standard, descriptor in enumerate(memoryview(rights[0][2]).cast("i")):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        _start(*marshal.loads(packet))
        for standard in range(3):
            os.dup2(null, standard)


def _start(cwd: bytes, argv: list[bytes], env: list[bytes]) -> None:
    try:
        os.chdir(cwd)
    except OSError as error:
        _report(error)
        return
    arguments, entries = _strings(argv), _strings(env)
    while (pid := _fork()) < 0:  # At the limit on processes. The sender counts on this one.
        time.sleep(0.1)
    if pid == 0:
        try:
            _setsid()
            _signal(signal.SIGCHLD, None)
            _prctl(_PR_SET_CHILD_SUBREAPER, _ON)
            _execve(argv[0], arguments, entries)
            _report(f"{os.fsdecode(argv[0])}: {os.strerror(ctypes.get_errno())}")
        finally:
            os._exit(125)
    os.chdir("/")


def _strings(items: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    array = (ctypes.c_char_p * (len(items) + 1))()
    array[:-1] = [*items]
    return array


def _report(fault: object) -> None:
    try:  # noqa: SIM105
        os.write(2, f"jobbridge: the job can't be started: {fault}\n".encode(errors="replace"))
    except OSError:
        pass


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
