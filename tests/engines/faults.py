"""What can go wrong with a request to a fake service."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field


class Refusal(Exception):
    """An error reply."""

    def __init__(self, status, code, message):
        super().__init__(message)
        self.status, self.code, self.message = status, code, message


@dataclass(frozen=True)
class Fault:
    status: int | None
    """None closes the connection with no reply."""
    code: str | None = None
    """None gives a gateway's HTML page instead of JSON."""
    message: str = "The request was not served."
    retry_after: float | None = None
    carried_out: bool = False
    """The request takes effect first."""


LOST_REPLY = Fault(None, carried_out=True)
LOST_REQUEST = Fault(None)
GATEWAY_TIMEOUT = Fault(504, carried_out=True)


class FaultQueue:
    """The faults that await each action. `*` stands for any action but the `spared`."""

    def __init__(self, spared=()):
        self._spared = spared
        self._waiting = defaultdict(list)

    def add(self, action, fault, times):
        self._waiting[action].append([fault, times])

    def clear(self):
        self._waiting.clear()

    def take(self, action):
        for name in (action,) if action in self._spared else (action, "*"):
            if waiting := self._waiting[name]:
                fault, times = waiting[0]
                waiting[0][1] = times and times - 1
                if times == 1:
                    del waiting[0]
                return fault
        return None


@dataclass
class Hold:
    """Keeps requests in flight: `arrived` is set by the first, and `release` lets them go."""

    carried_out: bool
    arrived: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def release(self):
        self.released.set()

    def wait(self):
        self.arrived.set()
        self.released.wait()
