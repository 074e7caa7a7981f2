"""What Ray Serve alone spends on a follow-up turn, beside all that vLLM's Rust front end does.

python -m loadtest.serve_floor --checkpoint moonshotai/Kimi-K2.5

Four deployments make this product's three handle calls, under its Serve settings and with as many
bytes. They parse nothing, stream nothing, and run no vLLM.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request

from app.kimi.prompt.writer import ID_BYTES
from app.main import REPLICA_VARIABLES
from loadtest import measure
from loadtest.benchmark_report import RUST
from loadtest.harness.servers import Product, shipped_config
from loadtest.lineup import SETTLE_S, Lineup
from loadtest.peers import add_checkpoint_option, text_model_folder
from loadtest.tables import print_table
from loadtest.turns import Json

ROUNDS = 5
REPLY_S = 0.33  # as long as the benchmark's 16 tokens take
_DONE = "done"


def _with_pickle(handle: DeploymentHandle) -> DeploymentHandle:
    return handle.options(request_serialization="pickle", response_serialization="pickle")


class Engine:
    async def __call__(self, prompt: bytes) -> str:
        await asyncio.sleep(REPLY_S)
        return _DONE


class Parser:
    def __init__(self, engine: DeploymentHandle) -> None:
        self._engine = _with_pickle(engine)

    async def __call__(self, prompt: bytes) -> str:
        return await self._engine.remote(prompt)


class Renderer:
    async def __call__(self, body: bytes) -> bytes:
        return body[: ID_BYTES * measure.LONG_TOKENS]


class Ingress:
    def __init__(self, renderer: DeploymentHandle, parser: DeploymentHandle) -> None:
        self._renderer, self._parser = _with_pickle(renderer), _with_pickle(parser)

    async def __call__(self, request: Request) -> str:
        return await self._parser.remote(await self._renderer.remote(await request.body()))


def build(args: Json) -> serve.Application:
    deployment = serve.deployment(
        max_ongoing_requests=1_000,
        logging_config={"enable_access_log": False},
        ray_actor_options={"num_cpus": 0.1, "runtime_env": {"env_vars": REPLICA_VARIABLES}},
    )
    parser = deployment(Parser).bind(deployment(Engine).bind())
    return deployment(Ingress).bind(deployment(Renderer).bind(), parser)


def _config() -> Json:
    config = shipped_config("replay")
    config["applications"] = [{"name": "empty", "import_path": "loadtest.serve_floor:build"}]
    # The callback looks after the product's own application.
    del config["controller_options"]["runtime_env"]["env_vars"][
        "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH"
    ]
    return config


async def _ms_per_request(empty: measure.ScriptedServer) -> float:
    replies, used = await measure.long_follow_ups(empty)
    if wrong := [reply.body for reply in replies if reply.body != _DONE.encode()]:
        raise AssertionError(f"a wrong reply: {wrong[0][-500:]!r}")
    return measure.cpu_figures(used, len(replies) / 1e3)["cpu"]


def _rounds(model: Path) -> list[tuple[float, float, float]]:
    rows = []
    with Lineup(model) as lineup, Product() as server:
        lineup.start([RUST])
        server.run(_config()).wait_until_healthy()
        time.sleep(SETTLE_S)
        empty = measure.ScriptedServer(server, lineup.script, script_in_request=True)
        for seed in range(ROUNDS):
            rust_ms = asyncio.run(measure.long_history(lineup.server(RUST), seed=seed))["cpu"]
            serve_ms = asyncio.run(_ms_per_request(empty))
            rows.append((serve_ms, rust_ms, serve_ms / rust_ms))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_option(parser)
    checkpoint = parser.parse_args().checkpoint
    with tempfile.TemporaryDirectory() as folder:
        rows = _rounds(text_model_folder(checkpoint, Path(folder)))
    print_table(
        ["Round", "Empty deployments, ms per request", "Rust front end", "Ratio"],
        [
            *([number, *row] for number, row in enumerate(rows, 1)),
            ["median", *map(median, zip(*rows, strict=True))],
        ],
    )


if __name__ == "__main__":
    main()
