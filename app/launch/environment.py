"""The variables with which Ray Serve must run this server.

Serve reads them when it is imported, and a config file can only list them one by one. So a config
lists `BOOTSTRAP` instead, which has Ray call `apply` as each worker process starts: Serve's
controller first, and then the proxies and replicas, which inherit the controller's variables.
This module must import nothing of Serve's.
"""

import contextlib
import os
import resource
import stat
from pathlib import Path

from app.cluster import haproxy

MAX_CONNECTIONS = 16_384  # of one node. Past Serve's 4,096, clients would hang and get no 429

BOOTSTRAP = {
    # What Ray turns `worker_process_setup_hook` into. `controller_options` takes only variables.
    "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": "app.launch.environment.apply",
    # Ray applies its default of 15 before it calls the hook, and a process cannot undo that.
    "RAY_worker_niceness": "0",
}

SERVE_VARIABLES = {
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "app.launch.controller.on_start",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # The throughput mode would hide and delay the logs.
    "RAY_SERVE_LOG_TO_STDERR": "1",
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    # Images and long prompts exceed the default of 4 MiB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(512 << 20),
    # A dead Engine frees its GPUs at once.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # On a busy machine, the defaults fail the start or replace a healthy proxy.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    # HAProxy would give up on a busy Ingress after 10 s, and send its requests to Serve's Python
    # proxy, which holds any number of bodies. A dead one is still found by its refused connections.
    "RAY_SERVE_HAPROXY_HEALTH_CHECK_FALL": "8",
    # By default, a change of replicas cuts the open streams after 120 s.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",
    # These save CPU.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    "RAY_SERVE_HAPROXY_TUNE_BUFSIZE": "65536",
}


def apply() -> None:
    """A variable that the config or the node has set keeps its value."""
    for name, value in (SERVE_VARIABLES | _haproxy_variables()).items():
        os.environ.setdefault(name, value)
    haproxy.name_clients()


def _haproxy_variables() -> dict[str, str]:
    """Serve would keep HAProxy's admin socket where any local user can redirect requests."""
    folder = private_folder(Path(f"/tmp/kimi-serve-{os.getuid()}"))  # a socket needs a short path
    _, open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return {
        "RAY_SERVE_HAPROXY_SOCKET_PATH": f"{folder}/admin.sock",
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": f"{folder}/exporter.sock",
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": f"{folder}/haproxy.cfg",
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": f"{folder}/server-state",
        # A connection takes 2.5 files, and HAProxy does not start if it cannot have them all.
        "RAY_SERVE_HAPROXY_MAXCONN": str(min(MAX_CONNECTIONS, open_files // 3)),
    }


def private_folder(folder: Path) -> Path:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} must be a folder that only this user can enter; remove it")
    return folder
