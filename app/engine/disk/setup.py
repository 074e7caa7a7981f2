"""Adds `args.disk_cache` to vLLM's configuration."""

import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import try_to_load_from_cache

from app.config.kv_transfer import GIB
from app.config.model import DiskCacheSettings
from app.doctor.disk import private_folder
from app.protocol.conversation import Json
from app.protocol.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Any other engine argument is taken to change what a block holds.
_HARMLESS = re.compile(r"max_num_\w+|kv_offloading_size|gpu_memory_utilization|load_format")


def add_disk_tier(config: "VllmConfig", disk: DiskCacheSettings, engine: Json) -> None:
    transfer = config.kv_transfer_config
    extra = transfer.kv_connector_extra_config if transfer else {}
    if not transfer or transfer.kv_connector != "OffloadingConnector" or "spec_name" in extra:
        raise ConfigError("args.disk_cache needs vLLM's own host tier, and its GPU worker")
    folder = private_folder(disk.folder)
    tier = {
        "type": "DiskTier",
        "module_path": "app.engine.disk.tier",
        "root_dir": str(folder / _model_digest(config, engine)),
        "quota_dir": str(folder),  # an earlier model's files count too, and go first
        "limit_bytes": int(disk.gib * GIB),
    }
    extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}


def _model_digest(config: "VllmConfig", engine: Json) -> str:
    """vLLM keeps models apart by name, which new weights keep."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    checkpoints = [
        checkpoint_identity(m.model, m.revision) for m in (config.model_config, draft) if m
    ]
    arguments = {key: value for key, value in engine.items() if not _HARMLESS.fullmatch(key)}
    text = json.dumps([checkpoints, arguments, version("vllm")], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def checkpoint_identity(model: str, revision: str | None) -> object:
    """A hub checkpoint's commit, or the names, sizes and times of a folder's files."""
    if Path(model).is_dir():
        files = (path for path in sorted(Path(model).iterdir()) if path.is_file())
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    cached = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(cached, str):
        raise ConfigError(f"args.disk_cache cannot tell the commit of {model}; use a folder")
    return model, Path(cached).parent.name
