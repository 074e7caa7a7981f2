"""What can differ between models. `families.py` has the table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from app.kimi.formats import Format
from app.protocol.adaptations import Adaptations
from app.protocol.conversation import Conversation, Thinking

if TYPE_CHECKING:
    from app.kimi.prompt.writer import PromptWriter
    from app.kimi.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    checkpoint: str  # a regular expression for the published name, in lower case
    model_type: str  # in the checkpoint's config.json
    format: Format
    write_prompt: Callable[["PromptWriter", Conversation, "Family", Adaptations], None]
    thinks: Literal["never", "optionally", "always"]
    own_vocabulary: Callable[[str], "Vocabulary"] | None = None  # reads one that is not Kimi's
    prompt_opens_think: bool = True  # otherwise the model writes the marker itself
    keeps_reasoning: Literal["in the open turn", "on request", "always"] = "in the open turn"
    default_system: str = ""
    after_default_system: str = ""
    typescript_tools: bool = False
    states_answer_schema: bool = False  # its own prompt format does
    image_patches: int = 0  # the most 14x14 patches an image keeps; 0 for a text-only model
    frame_patches: int = 0  # the same for a frame; 0 for a model that takes no video
    pending_tokens: int = 0  # the prompt's last tokens, which Moonshot does not count
    top_p: float = 0.95
    efforts: tuple[str, ...] = ()  # the thinking efforts that its prompt can state

    def shows_answer_schema(self, strict_api: bool) -> bool:
        """Under `strict_api` the prompt stays as Moonshot renders it."""
        return self.states_answer_schema or not strict_api

    def is_thinking(self, asked: Thinking) -> bool:
        """Whether this turn has reasoning. The prompt, the grammar and the parser all follow it.

        A model that always thinks is kept from it by a prompt whose reasoning is already closed.
        """
        return self.thinks != "never" and asked.enabled is not False
