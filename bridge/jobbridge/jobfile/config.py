"""The user's config file: targets by name, and defaults for every job."""

import os
import sys
from collections.abc import Mapping

from msgspec import Struct

from jobbridge.jobfile import files
from jobbridge.jobfile.fields import JOB
from jobbridge.jobfile.kinds import as_map
from jobbridge.jobfile.layers import overlay
from jobbridge.jobfile.nodes import Map, Node, Place


class Config(Struct, frozen=True):
    targets: Map
    defaults: Map


Configs = dict[tuple[str, str], Config]
"""Those that have been read, by their path and the current folder."""


def config_path(environ: Mapping[str, str]) -> str:
    if named := environ.get("JOBBRIDGE_CONFIG"):
        return os.path.expanduser(named)
    if sys.platform == "linux":  # What platformdirs would say, without its 20 ms of imports.
        home = environ.get("HOME") or os.path.expanduser("~")
        base = environ.get("XDG_CONFIG_HOME", "").strip()
        base = base if os.path.isabs(base) else os.path.join(home, ".config")
        return os.path.join(base, "jobbridge", "config.yaml")
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("jobbridge"), "config.yaml")


def read_config(environ: Mapping[str, str], folder: str, known: Configs | None = None) -> Config:
    known, where = {} if known is None else known, (config_path(environ), folder)
    if where not in known:
        known[where] = _read(*files.locate(*where))
    return known[where]


def _read(path: str, origin: Place) -> Config:
    empty = Map(origin, {})
    tree = files.read_tree(path, origin) if os.path.exists(path) else None
    if tree is None:
        return Config(empty, empty)
    top = top_level(tree)
    JOB.check_keys(top, "", also=["defaults"])
    targets = top.get("targets") or empty
    if not isinstance(targets, Map):
        raise targets.place.bad(
            "targets: the config holds targets by name, like `lab: {backend: ssh, host: lab}`;"
            " a default list goes under `defaults:`"
        )
    defaults = as_map(top.get("defaults") or empty, "defaults")
    JOB.check_keys(defaults, "defaults")
    return Config(targets, overlay(top.without(["targets", "defaults"]), defaults))


def top_level(tree: Node) -> Map:
    """A file's fields, less the keys that only hold anchors or point an editor to the schema."""
    top = as_map(tree, "")
    return top.without(key for key in top.entries if key.startswith("x-") or key == "$schema")
