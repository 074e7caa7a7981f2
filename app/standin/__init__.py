"""Three vLLM workers that need no GPU. None is Kimi. `docs/replay-worker.md` describes two, and
`docs/reference-suite.md` the tiny one.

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
    "tiny": "app.standin.tiny.worker.InterpretedWorker",
}


def register() -> None:
    """The `kimi_serve.plugins` entry point."""
    from app.config import settings
    from app.standin.hook import add_to_tables
    from app.standin.tiny.settings import TinySettings

    add_to_tables()
    settings.WORKERS["tiny"] = TinySettings


def platform_plugin() -> str | None:
    worker = os.environ.get(WORKER_VARIABLE)
    if worker not in WORKERS:
        return None
    quiet_warnings()
    if worker == "tiny":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off, for lack of a driver
        return "app.standin.tiny.platform.InterpretedPlatform"
    return "app.standin.platform.CpuPlatform"
