"""Two vLLM workers that need no GPU. Neither is Kimi.

vLLM calls `platform_plugin` in every process. It stays off unless the Engine, or a benchmark that
starts `vllm serve`, has set `WORKER_VARIABLE`.
"""

import os

WORKER_VARIABLE = "KIMI_SERVE_CPU_WORKER"
# A file of token ids to play for a request that brings none, as those of `vllm serve` do not.
SCRIPT_VARIABLE = "KIMI_SERVE_REPLAY_SCRIPT"
WORKERS = {"cpu": "app.standin.model.SmallModelWorker", "replay": "app.standin.replay.ReplayWorker"}


def platform_plugin() -> str | None:
    return (
        "app.standin.platform.CpuPlatform" if os.environ.get(WORKER_VARIABLE) in WORKERS else None
    )
