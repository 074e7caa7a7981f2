"""A server's life on a Ray cluster: `follow` its start, `drain` it, and `end_requests`.

`run` does these in its own process. For Ray's `serve run`, `controller` does them in tasks.
"""

import asyncio
import contextlib
import os
import signal
import tempfile
from typing import Any

import ray
import yaml
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from app.cluster import ray_compat
from app.cluster.nodes import on_this_node
from app.config.document import ConfigFile
from app.config.stages import Stage
from app.launch import status
from app.launch.guard import Guard
from app.protocol.errors import ConfigError

POLL_S = 0.5
STATUS_PERIOD_S = 2.0  # asking costs the controller CPU, which the replicas need to start
ANSWER_S = 5
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(config: ConfigFile, address: str, drain_s: float) -> None:
    """Serves until a signal. Raises a ConfigError with the cause if the server cannot start."""
    ray.init(address=address, namespace="serve")
    raylet = ray.get(ray.remote(lambda: os.getppid()).options(**on_this_node()).remote())
    guard = Guard(os.getpid(), raylet)
    guard.start()
    try:
        asyncio.run(_serve(config, guard, drain_s))
    finally:
        ray.shutdown()  # so that no worker's log follows the cause of a failure


async def follow(config: ConfigFile) -> None:
    """Returns when the server is ready, or raises a ConfigError with the cause."""
    while not await asyncio.to_thread(status.is_running, config):
        await asyncio.sleep(STATUS_PERIOD_S)
    print(*await status.ready_lines(config), sep="\n", flush=True)


async def drain(config: ConfigFile) -> None:
    """Returns when no request is open. Each round also reaches any Ingress that is new."""
    while any(count != 0 for count in await _ask_each_ingress(config, "refuse_requests")):
        await asyncio.sleep(POLL_S)


async def end_requests(config: ConfigFile) -> None:
    """Ends each open request with an error, then stops the Ingress replicas. Left to itself,
    Serve kills HAProxy first, and then keeps the unreachable replicas for 30 s."""
    for name in await _ask_each_ingress(config, "end_requests"):
        if isinstance(name, str):
            with contextlib.suppress(ValueError):  # it has gone already
                ray.kill(ray.get_actor(name, namespace="serve"))


async def _serve(config: ConfigFile, guard: Guard, drain_s: float) -> None:
    loop = asyncio.get_running_loop()
    submitted = asyncio.create_task(asyncio.to_thread(_submit, config))
    signals: asyncio.Queue[int] = asyncio.Queue()

    def on_signal(number: int) -> None:
        if not guard.cluster_is_alive():  # any call into Ray would hang
            os._exit(1)
        signals.put_nowait(number)

    async def start() -> None:
        await asyncio.shield(submitted)
        await follow(config)

    for number in _SIGNALS:
        loop.add_signal_handler(number, on_signal, number)
    started, signalled = asyncio.create_task(start()), asyncio.create_task(signals.get())
    try:
        await asyncio.wait([started, signalled], return_when=asyncio.FIRST_COMPLETED)
        if started.done():
            started.result()
        if await signalled == signal.SIGTERM and started.done():
            print(f"Draining for up to {drain_s:g} s. Another signal stops at once.", flush=True)
            ends = [asyncio.create_task(drain(config)), asyncio.create_task(signals.get())]
            await asyncio.wait(ends, timeout=drain_s, return_when=asyncio.FIRST_COMPLETED)
            ends[0].cancel()
        print("Stopping.", flush=True)
    finally:
        started.cancel()
        for number in _SIGNALS:
            loop.add_signal_handler(number, os._exit, 1)  # the guard ends what is left
        await asyncio.wait([submitted])
        await end_requests(config)
        await serve.shutdown_async()


def _submit(config: ConfigFile) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config.document, file)
        file.flush()
        try:
            ray_compat.submit_config(file.name)
        except SystemExit:
            raise ConfigError("Serve refused the config; its error is above") from None


async def _ask_each_ingress(config: ConfigFile, method: str) -> list[Any]:
    """The answers, with an exception for each that did not come."""
    answers: list[Any] = []
    for name in config.application_names:
        try:
            if await asyncio.to_thread(status.has_replicas, name, Stage.INGRESS):
                calls = serve.get_deployment_handle(Stage.INGRESS.value, name).broadcast(method)
                answers += await calls.results_async(timeout_s=ANSWER_S, return_exceptions=True)
        except (RayError, RayServeException, TimeoutError) as error:
            answers.append(error)
    return answers
