"""What the Renderer tells the later stages about a turn's grammar."""

from msgspec import Struct

ANSWER = ""  # stands for the answer among the names of tools


class GrammarSpec(Struct, frozen=True):
    lark: str  # in llguidance's syntax
    thinking_budget: int | None  # the matcher counts it, so one compiled grammar serves any
    # The strict tools, and the strict ANSWER, whose schemas it enforces whole.
    guaranteed: tuple[str, ...] = ()
