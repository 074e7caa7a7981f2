"""The differences between Kimi models."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from app.kimi.formats import K2, K3, Format
from app.protocol.conversation import Thinking
from app.util.plugins import load_plugins


@dataclass(frozen=True)
class Family:
    name: str
    format: Format
    thinks: Literal["never", "optionally", "always"]
    prompt_opens_think: bool = True  # otherwise the model writes the marker itself
    keeps_reasoning: Literal["in the open turn", "on request", "always"] = "in the open turn"
    default_system: str = ""
    after_default_system: str = ""
    after_message: str = ""
    typescript_tools: bool = False
    image_patches: int = 0  # the most 14x14 patches an image keeps; 0 for a text-only model
    pending_tokens: int = 0  # the prompt's last tokens, which Moonshot does not count
    top_p: float = 0.95
    efforts: tuple[str, ...] = ()  # the thinking efforts that its prompt can state
    results_as_user: bool = False  # it was not trained on tool messages

    def is_thinking(self, asked: Thinking) -> bool:
        """Whether this turn has reasoning. The prompt, the grammar and the parser all follow it.

        A model that always thinks is kept from it by a prompt whose reasoning is already closed.
        """
        return self.thinks != "never" and asked.enabled is not False


_KIMI = "You are Kimi, an AI assistant created by Moonshot AI."
_K25 = Family("k2.5", K2, "optionally", typescript_tools=True, image_patches=16_384)

FAMILIES = {
    family.name: family
    for family in [
        Family("k2", K2, "never", default_system=_KIMI, after_default_system="\n", top_p=1.0),
        Family(
            "k2-thinking", K2, "always", prompt_opens_think=False, default_system=_KIMI, top_p=1.0
        ),
        _K25,
        replace(_K25, name="k2.6", keeps_reasoning="on request"),
        replace(_K25, name="k2.7", thinks="always", keeps_reasoning="always"),
        Family(
            "k3",
            K3,
            "optionally",
            image_patches=65_536,
            pending_tokens=3,
            efforts=("low", "high", "max"),
        ),
        # Not Kimi: a small model whose prompt is K2's under other names.
        Family(
            "smollm2",
            K2,
            "never",
            default_system="You are a helpful assistant.",
            after_message="\n",  # without it, the model tends to end its turn at once
            results_as_user=True,
        ),
    ]
}

_NAME_PATTERNS = {
    "smollm2": r"smollm2",
    "k3": r"kimi.k3",
    "k2.7": r"kimi.k2[._]7",
    "k2.6": r"kimi.k2[._]6",
    "k2.5": r"kimi.k2[._]5",
    "k2-thinking": r"kimi.k2.thinking",
    "k2": r"kimi.k2.instruct",
}


def family_named(name: str) -> Family:
    load_plugins()
    return FAMILIES[name]


def family_from_name(checkpoint: str) -> str | None:
    """K2.5, K2.6 and K2.7 share one config.json, so the checkpoint's name is what tells."""
    for family, pattern in _NAME_PATTERNS.items():
        if re.search(pattern, checkpoint, re.IGNORECASE):
            return family
    return None
