"""What makes a plain `serve run CONFIG` check its config, exit on failure and stop promptly.

That command runs none of our code, and waits for ever whatever becomes of the application. The
shipped configs therefore name `on_start` as Serve's controller callback. Under any other launcher,
such as KubeRay, the callback only drops harmless warnings.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cache
from pathlib import Path

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from app.cluster import ray_compat
from app.config.document import ConfigFile, load_config
from app.launch import lifecycle, validation
from app.protocol.errors import ConfigError
from app.util.quiet import drop_warnings, quiet_warnings

LOG_DELIVERY_S = 1.5  # Ray forwards a worker's output to the command's terminal in batches
SHUTDOWN_DELAY_S = 15  # the longest that Serve's shutdown waits for requests to be ended


def on_start() -> None:
    """Runs in Serve's controller, before it starts HAProxy."""
    quiet_warnings()
    if len(ray.nodes()) == 1:
        drop_warnings("ray.serve", "won't accept connections from HAProxy on other nodes")
    if ray.get_runtime_context().was_current_actor_reconstructed:
        return
    for command, config in _serve_run_commands():
        try:
            validation.validate(config)
            validation.require_free_port(config)
        except ConfigError as error:
            _stop_with_cause(command, error)
            raise
        _on_this_node(_watch_start).remote(config, command.pid)
        _end_requests_before_shutdown(config)


def _serve_run_commands() -> Iterator[tuple[psutil.Process, ConfigFile]]:
    """Yields this job's driver if it is a blocking `serve run` of our config, on this machine."""
    for pid in ray_compat.local_driver_pids():
        with contextlib.suppress(psutil.Error):
            command = psutil.Process(pid)
            for config in _configs_run_by(command):
                yield command, config


def _configs_run_by(command: psutil.Process) -> Iterator[ConfigFile]:
    words = command.cmdline()
    if [Path(word).name for word in words[1:3]] != ["serve", "run"] or "--non-blocking" in words:
        return
    for word in words[3:]:
        with contextlib.suppress(ConfigError):  # this word is an option, or another file
            config = load_config(str(Path(command.cwd(), word)))
            if config.applications:
                yield config


def _on_this_node(function: object) -> ray.remote_function.RemoteFunction:
    node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=node)(function)


def _watch_start(config: ConfigFile, command_pid: int) -> None:
    command = psutil.Process(command_pid)
    try:
        lifecycle.wait_until_running(config)
    except ConfigError as error:
        for name in lifecycle.application_names(config):  # or Serve's retries would log on
            ray_compat.delete_without_waiting(name)
        time.sleep(LOG_DELIVERY_S)
        _stop_with_cause(command, error)
    else:
        print(*lifecycle.ready_lines(config), sep="\n", flush=True)


def _stop_with_cause(command: psutil.Process, error: ConfigError) -> None:
    """On SIGTERM the command prints its stack, waits half a second, stops the cluster if it
    started it, and exits with 15. The cause is repeated during that wait, so that it comes last."""
    cause = f"kimi-serve: {error}"
    print(cause, file=sys.stderr, flush=True)
    time.sleep(LOG_DELIVERY_S)
    with contextlib.suppress(psutil.Error, OSError):
        command.terminate()
        time.sleep(0.3)
        with open(f"/proc/{command.pid}/fd/2", "a") as stderr:
            print(cause, file=stderr)
        command.wait(timeout=30)


def _end_requests_before_shutdown(config: ConfigFile) -> None:
    @cache
    def start_ending() -> tuple[Future[None], float]:
        task = _on_this_node(lifecycle.end_requests).remote(config).future()
        return task, time.monotonic() + SHUTDOWN_DELAY_S

    def requests_have_ended() -> bool:
        task, deadline = start_ending()
        return task.done() or time.monotonic() > deadline

    ray_compat.delay_controller_shutdown(until=requests_have_ended)
