"""The Kimi models, and which of them a checkpoint is."""

import json
import re
from dataclasses import replace
from pathlib import Path

from app.kimi import formats
from app.kimi.family import Family
from app.kimi.prompt import k2, k3
from app.util.plugins import load_plugins

_K2 = Family(
    name="k2",
    checkpoint="kimi.k2.instruct",
    model_type="kimi_k2",
    format=formats.K2,
    write_prompt=k2.write_prompt,
    thinks="never",
    default_system="You are Kimi, an AI assistant created by Moonshot AI.",
    top_p=1.0,
)
_K25 = Family(
    name="k2.5",
    checkpoint="kimi.k2[._]5",
    model_type="kimi_k25",
    format=formats.K2,
    write_prompt=k2.write_prompt,
    thinks="optionally",
    typescript_tools=True,
    image_patches=16_384,
    frame_patches=4_096,
)
_K3 = Family(
    name="k3",
    checkpoint="kimi.k3",
    model_type="kimi_k3",
    format=formats.K3,
    write_prompt=k3.write_prompt,
    thinks="optionally",
    states_answer_schema=True,
    image_patches=65_536,
    pending_tokens=3,
    efforts=("low", "high", "max"),
)

FAMILIES = {
    family.name: family
    for family in [
        replace(_K2, after_default_system="\n"),
        replace(
            _K2,
            name="k2-thinking",
            checkpoint="kimi.k2.thinking",
            thinks="always",
            prompt_opens_think=False,
        ),
        _K25,
        replace(_K25, name="k2.6", checkpoint="kimi.k2[._]6", keeps_reasoning="on request"),
        replace(
            _K25,
            name="k2.7",
            checkpoint="kimi.k2[._]7(.code)?",
            thinks="always",
            keeps_reasoning="always",
        ),
        _K3,
        # Its prompt format is assumed to be K3's, with one more effort, as vLLM assumes.
        replace(
            _K3,
            name="k3.1",
            checkpoint="kimi.k3[._-]1(.pro)?",
            model_type="kimi_k31",
            efforts=("low", "medium", "high", "max"),
        ),
    ]
}

# Words that mark a copy of a model, not another model: a quantization, a date, a revision.
_COPY_WORD = (
    r"(nv|mx)?(fp|int|bf|nf)\d+|w\d+a(fp)?\d+|\d+bit|g\d+|awq|gptq|quantized|quark|autoround|"
    r"dynamic|block|hf|local|copy|models?|weights|checkpoints?|snapshots|main|latest|"
    r"\d{4}|\d{8}|[0-9a-f]{40}"
)
_COPY_WORDS = re.compile(rf"([\W_]*({_COPY_WORD})(?![^\W_]))*[\W_]*")
_ANY_VERSION = re.compile(r"kimi.k\d")


def family_named(name: str) -> Family:
    if name not in FAMILIES:  # finding plugins would take longer than a child process's own work
        load_plugins()
    return FAMILIES[name]


def family_from_name(checkpoint: str) -> str | None:
    """The family of a hub name or a folder, or None unless it is certain.

    K2.5, K2.6 and K2.7 share one config.json, so only the name tells them apart. A name with other
    words after it may be another model, so it counts only if the folder's config.json agrees.
    """
    load_plugins()
    name, model_type = _own_name(checkpoint), _model_type(checkpoint)
    of_type = [family.name for family in FAMILIES.values() if family.model_type == model_type]
    for family in FAMILIES.values():
        # No further digits of a version may follow: K3.2 is not K3, and K2.55 is not K2.5.
        found = re.search(rf"{family.checkpoint}(?![^\W_]|[._-]\d\d?(?![^\W_]))", name)
        if found and (
            family.name in of_type or (not of_type and _COPY_WORDS.fullmatch(name, found.end()))
        ):
            return family.name
    is_kimi = len(of_type) == 1 and model_type.startswith("kimi")
    return of_type[0] if is_kimi and not _ANY_VERSION.search(name) else None


def _own_name(checkpoint: str) -> str:
    """The path's last part that says more than `snapshots/REVISION` or `int4` does."""
    parts = reversed(checkpoint.lower().split("/"))
    return next((part for part in parts if not _COPY_WORDS.fullmatch(part)), "")


def _model_type(checkpoint: str) -> str:
    try:
        config = json.loads((Path(checkpoint).expanduser() / "config.json").read_bytes())
        return str(config["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""
