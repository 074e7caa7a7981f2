"""Check a config, then serve it until Ctrl-C or SIGTERM.

This is `serve run` with three additions: mistakes are found before Ray starts, the config may
leave out Serve's variables, and SIGTERM ends open requests as cleanly as Ctrl-C does.
"""

import argparse
import copy
import os
import signal
import tempfile
import time
from typing import Any

import yaml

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
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or a shipped config's name")
    parser.add_argument("--address", help="a running Ray cluster to join; default $RAY_ADDRESS")


def run(arguments: argparse.Namespace) -> int:
    for name, value in RAY_VARIABLES.items():
        os.environ.setdefault(name, value)
    if keys_file := os.environ.get(FILE_VARIABLE):
        os.environ[FILE_VARIABLE] = os.path.abspath(keys_file)
    from app.launch import validation

    config = with_defaults(load_config(arguments.config))
    for settings in validation.validate(config):
        _check_files(settings)
    validation.require_free_port(config)
    _serve(config, arguments.address)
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


def _serve(config: ConfigFile, address: str | None) -> None:
    import click
    import ray
    from ray import serve
    from ray.serve.scripts import cli

    from app.launch import lifecycle

    ray.init(address=address, namespace="serve")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            yaml.safe_dump(config.document, file)
            file.flush()
            cli.main(["run", file.name, "--non-blocking"], standalone_mode=False)
        lifecycle.wait_until_running(config)
        print(*lifecycle.ready_lines(config), sep="\n", flush=True)
        while True:
            time.sleep(1)
    except (KeyboardInterrupt, click.Abort):  # the second is Ctrl-C within Serve's command
        print("Stopping.", flush=True)
    finally:
        lifecycle.end_requests(config)
        serve.shutdown()
        ray.shutdown()  # so that no worker's log follows the cause of a failure
