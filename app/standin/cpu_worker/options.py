"""What the Engine tells a stand-in worker, through vLLM's `additional_config`."""

from typing import Any

import msgspec
from msgspec import Struct

from app.config.model import OUR_KEY
from app.sizing.hardware import Layout
from app.sizing.step_time import DRAFT_ACCEPTANCE, StepTime

# vLLM is told of a KV cache with one layer and one head of this size, in float16.
HEAD_SIZE = 2
KV_BYTES_PER_TOKEN = 2 * HEAD_SIZE * 2


class Options(Struct):
    vocabulary: str
    family: str
    step_ms: float = 20
    speed: float = 1
    draft_acceptance: float = DRAFT_ACCEPTANCE
    cache_tokens: int = 4 << 20
    fused_steps: int = 1  # modelled decode steps in each of vLLM's steps
    hardware: str | None = None
    checkpoint: str = ""
    engine: dict[str, Any] = {}  # the arguments of the modelled layout, before translation

    @property
    def layout(self) -> Layout:
        return Layout.of(self.family, self.checkpoint, self.engine)

    @property
    def step_time(self) -> StepTime | None:
        return StepTime(self.layout, self.hardware) if self.hardware else None


def options_in(additional_config: Any) -> Options:
    return msgspec.convert(additional_config[OUR_KEY], Options)
