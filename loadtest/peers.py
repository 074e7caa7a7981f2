"""`vllm serve` and its Rust front end, on the replay worker."""

import json
import shutil
from pathlib import Path

from app.engine.vllm.arguments import OUR_KEY
from app.standin import SCRIPT_VARIABLE, WORKER_VARIABLE
from loadtest.scripts import Script
from loadtest.servers import BIN, Server, shipped_config

_FILES = [
    "config.json",
    "chat_template.jinja",
    "tiktoken.model",
    "tokeniz*",
    "tool_declaration_ts.py",
]


def text_model_folder(checkpoint: str, folder: Path) -> Path:
    """Kimi K2.5's tokenizer, template and language model's shape, without weights or vision."""
    source = Path(checkpoint)
    if not source.is_dir():
        from huggingface_hub import snapshot_download

        source = Path(snapshot_download(checkpoint, allow_patterns=_FILES))
    for pattern in _FILES:
        if not (paths := list(source.glob(pattern))):
            raise SystemExit(f"{checkpoint} has no {pattern}, which vllm serve needs")
        for path in paths:
            shutil.copyfile(path, folder / path.name)
    config = json.loads((folder / "config.json").read_text())["text_config"]
    for key in ("auto_map", "quantization_config", "rope_scaling"):
        config.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Peer(Server):
    def start(self, model: Path, script: Script, rust: bool, stream_interval: int) -> "Peer":
        args = shipped_config("replay")["applications"][0]["args"]
        (self.folder / "script.json").write_text(json.dumps(script.ids))
        self.environment |= {
            WORKER_VARIABLE: "replay",
            SCRIPT_VARIABLE: str(self.folder / "script.json"),
            "VLLM_USE_RUST_FRONTEND": str(int(rust)),
        }
        worker = {"vocabulary": str(model), "family": "k2.5", "step_ms": args["replay_step_ms"]}
        self.spawn(
            BIN / "vllm", "serve", model, "--served-model-name", "kimi", "--trust-remote-code",
            "--host", "127.0.0.1", "--port", self.port, "--enforce-eager",
            "--enable-prefix-caching", "--enable-auto-tool-choice", "--tool-call-parser", "kimi_k2",
            "--reasoning-parser", "kimi_k2", "--stream-interval", stream_interval,
            "--additional-config", json.dumps({OUR_KEY: worker}),
            *(f"--{key.replace('_', '-')}={value}" for key, value in args["engine"].items()),
        )  # fmt: skip
        self.wait_until_healthy()
        return self
