"""Check a config, then serve it until Ctrl-C or SIGTERM.

Beyond what `serve run` gives, it finds mistakes before Ray starts, keeps a cluster of its own on
loopback, and drains on SIGTERM.
"""

import argparse
import copy
import os
from typing import Any

from app.cli.options import positive_integer
from app.config.document import ConfigFile, load_config
from app.config.settings import Settings
from app.ingress.access.keys import FILE_VARIABLE, Keys
from app.kimi.vocabulary import load_vocabulary
from app.launch.environment import BOOTSTRAP

# Read by the processes of a cluster that this command starts.
RAY_VARIABLES = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` builds a second environment for workers
    "RAY_worker_niceness": "0",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller calls one of Ray's
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Such a cluster has one node, so nothing need reach it from another.
ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray obeys it on Linux too
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or a shipped config's name")
    parser.add_argument("--address", help="a running Ray cluster to join; default $RAY_ADDRESS")
    parser.add_argument(
        "--drain-seconds",
        type=positive_integer,
        default=300,
        metavar="N",
        help="how long open requests get to end after SIGTERM; default %(default)s",
    )


def run(arguments: argparse.Namespace) -> int:
    address = arguments.address or os.environ.get("RAY_ADDRESS") or "local"
    for name, value in (RAY_VARIABLES | (ON_LOOPBACK if address == "local" else {})).items():
        os.environ.setdefault(name, value)
    if keys_file := os.environ.get(FILE_VARIABLE):
        os.environ[FILE_VARIABLE] = os.path.abspath(keys_file)
    from app.launch import launcher, validation  # Ray reads those variables at import

    config = with_defaults(load_config(arguments.config))
    for settings in validation.validate(config):
        _check_files(settings)
    validation.require_free_port(config)
    launcher.run(config, address, arguments.drain_seconds)
    return 0


def with_defaults(config: ConfigFile) -> ConfigFile:
    """Adds Serve's variables, and listens on loopback where Serve would take every address."""
    document: dict[str, Any] = copy.deepcopy(dict(config.document))
    shipped = {name: os.environ.get(name, value) for name, value in BOOTSTRAP.items()}
    for path, defaults in (
        (["http_options"], {"host": "127.0.0.1"}),
        (["controller_options", "runtime_env", "env_vars"], shipped),
    ):
        section: object = document
        for key in path:
            section = section.setdefault(key, {}) if isinstance(section, dict) else None
        if isinstance(section, dict):  # otherwise validation names the mistake
            section |= defaults | section
    return ConfigFile(config.name, document)


def _check_files(settings: Settings) -> None:
    Keys(share_cache=settings.share_cache_between_keys)
    load_vocabulary(settings.vocabulary_source, settings.model_family)
