"""The variables with which Ray Serve must run this server.

Serve reads them when it is imported, and a config file can only list them one by one. So a config
lists `BOOTSTRAP` instead, which has Ray call `apply` as each worker process starts: Serve's
controller first, and then the proxies and replicas, which inherit the controller's variables.
This module must import nothing of Serve's.
"""

import os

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
    for name, value in SERVE_VARIABLES.items():
        os.environ.setdefault(name, value)
