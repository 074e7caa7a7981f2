"""Two vLLM workers that need no GPU. Neither is Kimi. `docs/replay-worker.md` describes them.

vLLM calls `platform_plugin` in every process. The plugin stays off unless the Engine, or a
benchmark that starts `vllm serve`, has set `WORKER_VARIABLE`.
"""

import os

from app.util.quiet import quiet_warnings

WORKER_VARIABLE = "KIMI_SERVE_CPU_WORKER"
# A JSON file of token ids, played for requests that bring no script, as under `vllm serve`.
SCRIPT_VARIABLE = "KIMI_SERVE_REPLAY_SCRIPT"
# A file to which each replay worker appends the real seconds that it has lately fallen behind.
LAG_VARIABLE = "KIMI_SERVE_REPLAY_LAG_FILE"
WORKERS = {
    "cpu": "app.standin.small_model.worker.SmallModelWorker",
    "replay": "app.standin.replay.worker.ReplayWorker",
}


def register() -> None:
    """The `kimi_serve.plugins` entry point."""
    from app.config import settings
    from app.standin.replay.settings import ReplaySettings
    from app.standin.settings import StandInSettings

    settings.WORKERS.update(cpu=StandInSettings, replay=ReplaySettings)


def platform_plugin() -> str | None:
    if os.environ.get(WORKER_VARIABLE) not in WORKERS:
        return None
    quiet_warnings()
    return "app.standin.platform.CpuPlatform"
