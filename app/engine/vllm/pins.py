"""Keeps `trust_remote_code` to one commit of each repository.

Kimi's tokenizer is code in the checkpoint. At a branch, each start would run whatever was pushed
there last. So the first start notes the branch's commit in the hub's cache, and later ones use it.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_download

from app.kimi.vocabulary import is_hub_name
from app.protocol.errors import ConfigError

logger = logging.getLogger("ray.serve")


def pinned_revisions(arguments: dict[str, Any]) -> dict[str, Any]:
    """The engine arguments that change. Offline, the cache itself is the pin."""
    if not arguments.get("trust_remote_code") or constants.HF_HUB_OFFLINE:
        return {}
    model = arguments["model"]
    changes: dict[str, Any] = {"revision": _commit(model, arguments.get("revision"))}
    if arguments.get("tokenizer") or arguments.get("tokenizer_revision"):
        source, revision = arguments.get("tokenizer") or model, arguments.get("tokenizer_revision")
        changes["tokenizer_revision"] = _commit(source, revision, "tokenizer_config.json")
    if (draft := arguments.get("speculative_config") or {}).get("model"):
        commit = _commit(draft["model"], draft.get("revision"))
        changes["speculative_config"] = draft | {"revision": commit}
    return changes


def _commit(name: str, revision: str | None, file: str = "config.json") -> str | None:
    if not is_hub_name(name) or re.fullmatch("[0-9a-f]{40}", revision or ""):
        return revision
    label = f"{name}@{revision or 'main'}"
    pin = Path(constants.HF_HUB_CACHE, "kimi-serve-pins", quote(label, safe="@"))
    if not pin.exists():
        commit = Path(hf_hub_download(name, file, revision=revision)).parent.name
        try:
            pin.parent.mkdir(parents=True, exist_ok=True)
            draft = pin.with_name(f".{os.urandom(8).hex()}")  # other ranks may read at any time
            draft.write_text(commit)
            draft.replace(pin)
        except OSError as error:
            fix = "set its revision to a commit, or set HF_HUB_OFFLINE=1"
            raise ConfigError(f"cannot pin {label} in {pin} ({error.strerror}): {fix}") from None
    commit = pin.read_text().strip()
    logger.info("%s is pinned to commit %s. To move on, delete %s.", label, commit, pin)
    return commit
