"""Appends exceptions to `<backend>_exception.log`. It never raises."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Lock

from jobbridge.contract import BridgeError
from jobbridge.journal.info import rfc3339
from jobbridge.journal.masking import mask

_MAX_MESSAGE = 2000


def explain(error: BaseException) -> str:
    """The error on one line, fit to show and to store."""
    text = str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}"
    line = " ".join(mask(text).encode(errors="replace").decode().splitlines())
    return line if len(line) <= _MAX_MESSAGE else f"{line[:_MAX_MESSAGE]}..."


def code_of(error: BaseException) -> str:
    return error.code if isinstance(error, BridgeError) else BridgeError.code


class ExceptionLog:
    """The log of one job, or of a process that has none. A fault that repeats is written once,
    and then counted at 10, 100, 1,000... and at the end."""

    def __init__(self, folders: Sequence[str | None], job_id: str | None = None) -> None:
        """The first of `folders` that can be written is used."""
        self._folders = [folder for folder in folders if folder]
        self._job_id = job_id or "-"
        self._repeats: dict[tuple[object, ...], tuple[int, str, str]] = {}
        self._lock = Lock()

    def record(self, error: BaseException, backend: str | None = None) -> None:
        name = backend or "jobbridge"
        fault = (name, *_signature(error))
        with self._lock:
            count = self._repeats[fault][0] + 1 if fault in self._repeats else 1
            self._repeats[fault] = (count, name, explain(error))
        if count == 1:
            import traceback

            trace = mask("".join(traceback.format_exception(error)))
            self._append(name, f"{code_of(error)}: {explain(error)}\n{trace}")
        elif _is_power_of_ten(count):
            self._append_count(*self._repeats[fault])

    def close(self) -> None:
        with self._lock:
            repeats, self._repeats = self._repeats, {}
        for count, name, latest in repeats.values():
            if not _is_power_of_ten(count):
                self._append_count(count, name, latest)

    def _append_count(self, count: int, name: str, latest: str) -> None:
        self._append(name, f"repeated {count} times; the latest: {latest}\n")

    def _append(self, name: str, text: str) -> None:
        entry = f"{rfc3339(time.time())} job {self._job_id} {text}\n".encode(errors="replace")
        # Non-blocking, so that a FIFO in the log's place can't hold up a stop.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        for folder in self._folders:
            with suppress(OSError):
                os.makedirs(folder, mode=0o700, exist_ok=True)
                path = os.path.join(folder, f"{name}_exception.log")
                with open(os.open(path, flags, 0o600), "ab", buffering=0) as file:
                    file.write(entry)
                return


def _signature(error: BaseException) -> list[object]:
    """Where and what, but not the text, which changes with every request id. Each place counts
    once, since an error that is kept and raised again adds its places to its traceback again."""
    parts: list[object] = [type(error), type(error.__cause__)]
    frame = error.__traceback__
    while frame is not None:
        parts.append((frame.tb_frame.f_code, frame.tb_lineno))
        frame = frame.tb_next
    return list(dict.fromkeys(parts))


def _is_power_of_ten(count: int) -> bool:
    return str(count).rstrip("0") == "1"
