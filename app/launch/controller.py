"""Gives a plain `serve run CONFIG` the launcher's checks, its start and its stop.

That command runs none of our code, and waits for ever whatever becomes of the application. So
`on_start` is Serve's controller callback. Under anything else, such as KubeRay, it only drops
harmless warnings.
"""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import time
from concurrent.futures import Future
from functools import cache
from pathlib import Path

import psutil
import ray
from ray import serve
from ray.util.state import list_jobs
from ray.util.state.exception import RayStateApiException

from app.cluster import ray_compat
from app.cluster.nodes import node_address, on_this_node
from app.config.document import ConfigFile, load_config
from app.launch import launcher, validation
from app.launch.guard import Guard
from app.protocol.errors import ConfigError
from app.util.quiet import drop_warnings, quiet_warnings

LOG_DELIVERY_S = 1.5  # Ray forwards a worker's output to the command's terminal in batches
SHUTDOWN_DELAY_S = 15  # the longest that Serve's shutdown waits for requests to be ended

logger = logging.getLogger("ray.serve")


def on_start() -> None:
    """Runs in Serve's controller, before it starts HAProxy."""
    quiet_warnings()
    if len(ray.nodes()) == 1:
        drop_warnings("ray.serve", "won't accept connections from HAProxy on other nodes")
    if ray.get_runtime_context().was_current_actor_reconstructed:
        return
    command = _local_driver()
    if not command or not (path := _file_served_by(command)):
        return
    try:
        config = load_config(str(path))
        if not config.applications:
            return
        validation.validate(config)
        validation.require_free_port(config)
    except ConfigError as error:
        _stop_with_cause(command, error)
        raise
    Guard(command.pid, raylet_pid=os.getppid()).start()
    _follow.options(**on_this_node()).remote(config, command.pid)
    _end_requests_before_shutdown(config)


def _local_driver() -> psutil.Process | None:
    """The process that started Serve, if it is on this machine."""
    context = ray.get_runtime_context()
    try:
        for job in list_jobs(context.gcs_address, filters=[("job_id", "=", context.get_job_id())]):
            if job.driver_info and job.driver_info.node_ip_address == node_address():
                return psutil.Process(int(job.driver_info.pid))
    except (RayStateApiException, ValueError, ConnectionError, psutil.Error) as error:
        # The state API needs Ray's dashboard, which a cluster may lack.
        logger.warning("A failed start will not end `serve run`, which was not found: %s", error)
    return None


def _file_served_by(command: psutil.Process) -> Path | None:
    words = command.cmdline()
    if [Path(word).name for word in words[1:3]] != ["serve", "run"]:
        return None
    target, is_blocking = ray_compat.parse_serve_run(words[3:])
    path = Path(command.cwd(), target)
    return path if is_blocking and path.is_file() else None


@ray.remote(max_calls=1)
def _follow(config: ConfigFile, command_pid: int) -> None:
    command = psutil.Process(command_pid)
    try:
        asyncio.run(launcher.follow(config))
    except ConfigError as error:
        for name in config.application_names:  # or Serve's retries would log on
            threading.Thread(target=serve.delete, args=[name], daemon=True).start()
        time.sleep(LOG_DELIVERY_S)
        _stop_with_cause(command, error)


@ray.remote(max_calls=1)
def _end_requests(config: ConfigFile) -> None:
    asyncio.run(launcher.end_requests(config))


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
        task = _end_requests.options(**on_this_node()).remote(config).future()
        return task, time.monotonic() + SHUTDOWN_DELAY_S

    def requests_have_ended() -> bool:
        task, deadline = start_ending()
        return task.done() or time.monotonic() > deadline

    ray_compat.delay_controller_shutdown(until=requests_have_ended)
