"""Real NNI experiments, from the environments that .ci/engines/nni.sh installs."""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from jobbridge.testing import eventually

VERSIONS = ("3.0", "2.10.1")
EXAMPLES = Path(__file__).parents[2] / "examples/nni"
PATIENCE = 240

# nnictl as it is, but for the three seconds that it gives the manager to start.
_NNICTL = """
from nni.experiment import launcher
from nni.tools.nnictl.nnictl import parse_args
launcher._check_rest_server.__defaults__ = (120, None)
parse_args()
"""


def find_engine(name):
    folder = Path(os.environ.get("JOBBRIDGE_TEST_ENGINES", ""), name).absolute()
    if not folder.is_dir():
        pytest.skip(f"needs {name}: run .ci/engines/nni.sh DIR, and set JOBBRIDGE_TEST_ENGINES=DIR")
    return folder


class Nni:
    """One NNI in a sandbox. Its dlcUtil.py is a copy, so the shared installation never changes."""

    def __init__(self, version, sandbox):
        self.version, self._sandbox = version, sandbox
        venv = find_engine(f"nni-{version}")
        self.python = venv / "bin/python"
        (installed,) = venv.glob("lib/*/site-packages/nni_node")
        own = sandbox.root / "site/nni_node"
        shutil.copytree(installed / "config", own / "config")
        for path in installed.iterdir():
            if path.name not in ("config", "__pycache__"):
                (own / path.name).symlink_to(path)
        self.script = own / "config/dlc/dlcUtil.py"
        # NNI's python3 comes first, and has no jobbridge.
        path = [venv / "bin", Path(sys.executable).parent, sandbox.env["PATH"]]
        sandbox.env["PATH"] = os.pathsep.join(map(str, path))
        sandbox.env |= {"PYTHONPATH": str(own.parent), "HOME": str(sandbox.root)}
        sandbox.env["OPENBLAS_NUM_THREADS"] = "1"
        # Else NNI makes its config in the venv on first use, where another test may see it empty.
        sandbox.env["NNI_CONFIG_DIR"] = str(sandbox.root / "nni-config")
        self._manager = self._port = self.id = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._manager is not None:
            self.kill_manager()
        # A tuner whose manager was killed tries to reconnect for a long time.
        for process in self._sandbox.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[1:3] == ["-m", "nni"]:
                    process.kill()

    def example(self, name):
        """Copy an example into the sandbox, and return its config."""
        shutil.copytree(EXAMPLES / name, self._sandbox.work, dirs_exist_ok=True)
        return yaml.safe_load((self._sandbox.work / "experiment.yaml").read_text())

    def dlc_example(self, dlc):
        """The config of the example for the dlc platform, with the fake as its account."""
        config, nas = self.example("dlc"), self._sandbox.root / "nas"
        nas.mkdir()
        config["trainingService"][0] |= {
            "accessKeyId": dlc.key_id,
            "accessKeySecret": dlc.secret,
            "localStorageMountPoint": str(nas),
            "containerStorageMountPoint": str(nas),
        }
        self._sandbox.env |= {k: v for k, v in dlc.env().items() if "ACCESS_KEY" not in k}
        self.provide_to(dlc)
        return config

    def provide_to(self, dlc):
        """Give the fake's pods an image that has this NNI."""
        dlc.image_env = {"PATH": self._sandbox.env["PATH"], "OPENBLAS_NUM_THREADS": "1"}

    def create(self, config):
        text = yaml.safe_dump({**config, "nniManagerIp": "127.0.0.1"})
        self._port = _free_ports()
        file = self._sandbox.write("experiment.yaml", text)
        self._nnictl("create", "--config", file, "--port", str(self._port))
        registry = self._sandbox.root / "nni-experiments/.experiment"
        ((self.id, entry),) = json.loads(registry.read_text()).items()
        self._manager = psutil.Process(entry["pid"])

    @property
    def folder(self):
        return self._sandbox.root / "nni-experiments" / self.id

    def get(self, route):
        with requests.Session() as session:
            session.trust_env = False
            url = f"http://127.0.0.1:{self._port}/api/v1/nni/{route}"
            return session.get(url, timeout=PATIENCE).json()

    def wait_for(self, condition, what):
        def is_met():
            status = self.get("check-status")
            assert not status["errors"], status
            return condition()

        return eventually(is_met, PATIENCE, what)

    def wait_until_done(self):
        self.wait_for(lambda: self.get("check-status")["status"] == "DONE", "the experiment's end")

    def trials(self):
        """In their order, as the web portal gets them."""
        metrics = sorted(self.get("metric-data"), key=lambda metric: metric["sequence"])

        def values(trial, kind):
            own = (
                m for m in metrics if (m["trialJobId"], m["type"]) == (trial["trialJobId"], kind)
            )
            return [json.loads(json.loads(metric["data"])) for metric in own]

        return [
            {
                "id": trial["trialJobId"],
                "status": trial["status"],
                "parameters": json.loads(trial["hyperParameters"][0])["parameters"],
                "intermediate": values(trial, "PERIODICAL"),
                "final": values(trial, "FINAL"),
            }
            for trial in sorted(self.get("trial-jobs"), key=lambda trial: trial["sequenceId"])
        ]

    def stop(self):
        self._nnictl("stop", self.id)

    def kill_manager(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._manager.kill()

    def _nnictl(self, *words):
        done = subprocess.run(
            [self.python, "-c", _NNICTL, *words],
            cwd=self._sandbox.work,
            env=self._sandbox.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr


def _free_ports():
    """The first of two, below the ephemeral range."""
    while True:
        first = random.SystemRandom().randrange(9_000, 12_000)
        with contextlib.ExitStack() as sockets, contextlib.suppress(OSError):
            for port in (first, first + 1):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
