"""Linux namespaces in which any user is root."""

import shutil
import subprocess

import pytest

OWN_MOUNTS = ("--mount",)
OWN_PIDS = ("--pid", "--fork", "--mount-proc")


def unshare(flags, to_play, first=()):
    """The words that run a command there, after the wrapper `first`. Skips if they don't work."""
    wrapper = ["unshare", "--user", "--map-root-user", *flags, *first]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip(f"{to_play} is played with a namespace, which isn't available")
    return wrapper
