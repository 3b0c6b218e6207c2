"""A loopback PAI-DLC for the real SDK. It checks signatures and really runs each pod's command.

    with FakeDlc() as dlc:
        env = {**os.environ, **dlc.env()}       # dummy keys and JOBBRIDGE_DLC_ENDPOINT
        dlc.fail("CreateJob", LOST_REPLY)
        ...
        assert dlc.calls["CreateJob"] == 1 and not dlc.active()

`FakeDlc(run_commands=False)` starts no process: its jobs run until they are stopped or ended.
"""

from tests.dlc.fake.server import FakeDlc
from tests.engines.faults import GATEWAY_TIMEOUT, LOST_REPLY, LOST_REQUEST, Fault

UNAVAILABLE = Fault(503, "ServiceUnavailable", "The service is not available just now.")


def throttled(retry_after=None):
    return Fault(400, "Throttling.User", "The request was denied by flow control.", retry_after)


__all__ = [
    "GATEWAY_TIMEOUT",
    "LOST_REPLY",
    "LOST_REQUEST",
    "UNAVAILABLE",
    "FakeDlc",
    "Fault",
    "throttled",
]
