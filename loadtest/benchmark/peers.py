"""`vllm serve` and its Rust front end, on the replay worker."""

import json
import shutil
from argparse import ArgumentParser
from pathlib import Path

from app.config.settings import load_settings
from app.engine.vllm.arguments import plain_arguments
from app.protocol.conversation import Json
from app.standin import SCRIPT_VARIABLE, WORKER_VARIABLE
from loadtest.harness.servers import BIN, Server
from loadtest.inputs.scripts import ScriptedReply

_FILES = [
    "config.json",
    "chat_template.jinja",
    "tiktoken.model",
    "tokeniz*",
    "tool_declaration_ts.py",
]
_FRONT_END_FLAGS = {
    "host": "127.0.0.1",
    "trust_remote_code": True,
    "enable_prompt_tokens_details": True,
    "enable_auto_tool_choice": True,
    "tool_call_parser": "kimi_k2",
    "reasoning_parser": "kimi_k2",
}


def add_checkpoint_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        default="moonshotai/Kimi-K2.5",
        help="a folder or hub name. No weights are read, but vllm serve runs its tokenizer's code",
    )


def text_model_folder(checkpoint: str, folder: Path) -> Path:
    """Fills `folder` with the tokenizer, the chat template and the language model's config."""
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
    """`vllm serve`, with the engine arguments and the worker of one of our configs."""

    def __init__(self, *, rust: bool = False) -> None:
        super().__init__({WORKER_VARIABLE: "replay", "VLLM_USE_RUST_FRONTEND": str(int(rust))})

    def play(self, script: ScriptedReply) -> None:
        """Sets the reply to every request. Call it before `start`."""
        path = self.folder / "script.json"
        path.write_text(json.dumps(script.ids))
        self.environment[SCRIPT_VARIABLE] = str(path)

    def start(self, config: Json, model: Path, **more_flags: object) -> None:
        engine = plain_arguments(load_settings(config["applications"][0]["args"]))
        for key in ("model", "skip_tokenizer_init"):  # its front end needs the real tokenizer
            engine.pop(key, None)
        flags = engine | _FRONT_END_FLAGS | {"port": self.port} | more_flags
        self.spawn(BIN / "vllm", "serve", model, *(_flag(*item) for item in flags.items()))
        self.wait_until_healthy()


def _flag(key: str, value: object) -> str:
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
