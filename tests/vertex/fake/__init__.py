"""A loopback Vertex AI, Cloud Logging and token service for the real SDK. It runs the commands.

    with FakeVertex() as vertex:
        env = {**os.environ, **vertex.env()}        # dummy credentials
        job = {"command": "echo hi", "targets": [vertex.target()]}
        vertex.fail("CreateCustomJob", LOST_REPLY)
        ...
        assert vertex.calls["CreateCustomJob"] == 1 and not vertex.active()

`FakeVertex(run_commands=False)` starts no process: its jobs run until they are cancelled or ended.
"""

from tests.engines.faults import GATEWAY_TIMEOUT, LOST_REPLY, Fault
from tests.vertex.fake.server import FakeVertex

UNAVAILABLE = Fault(503, "UNAVAILABLE", "The service is currently unavailable.")
NO_QUOTA = Fault(
    429,
    "RESOURCE_EXHAUSTED",
    "The following quota metrics exceed quota limits: "
    "aiplatform.googleapis.com/custom_model_training_nvidia_t4_gpus",
)
FORBIDDEN = Fault(403, "PERMISSION_DENIED", "Permission denied for all log views")

__all__ = [
    "FORBIDDEN",
    "GATEWAY_TIMEOUT",
    "LOST_REPLY",
    "NO_QUOTA",
    "UNAVAILABLE",
    "FakeVertex",
    "Fault",
]
