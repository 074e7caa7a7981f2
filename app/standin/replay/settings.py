"""The replay worker's keys of `args`, and what it changes in the stages."""

from array import array
from hashlib import blake2b
from typing import Any
from zlib import crc32

from msgspec.structs import replace
from pydantic import Field, field_validator

from app.api.body import RequestModel, TokenId, validate
from app.config.model import HubRepository
from app.kimi.vocabulary import is_hub_name, load_vocabulary
from app.protocol.conversation import AnswerFormat, Request
from app.protocol.errors import invalid
from app.protocol.messages import Generation
from app.sizing.step_time import DRAFT_ACCEPTANCE, GPU_SPEEDS
from app.standin.cpu_worker.options import Options
from app.standin.replay.clock import ScaledClock
from app.standin.replay.engine_args import replay_arguments
from app.standin.replay.improvise import improvise
from app.standin.settings import StandInSettings
from app.util.clock import Clock


class _ReplayField(RequestModel):
    token_ids: list[TokenId]


class ReplaySettings(StandInSettings):
    notice = "This is NOT Kimi: the replay worker plays scripted tokens, and runs no model."

    replay_step_ms: float = Field(20, ge=0)  # unused with `replay_hardware`
    replay_hardware: str | None = None
    replay_speed: float = Field(1, gt=0)
    replay_draft_acceptance: float = Field(DRAFT_ACCEPTANCE, ge=0, le=1)

    @field_validator("replay_hardware")
    @classmethod
    def _known_gpu(cls, gpu: str | None) -> str | None:
        if gpu is not None and gpu.upper() not in GPU_SPEEDS:
            raise ValueError(f"{gpu!r} is no known GPU; use one of {', '.join(GPU_SPEEDS)}")
        return gpu and gpu.upper()

    @property
    def clock(self) -> Clock:
        return ScaledClock(self.replay_speed)

    @property
    def modelled_gpu(self) -> str:
        return self.replay_hardware or ""

    @property
    def reserved_gpus(self) -> int:
        """With `replay_hardware`, the GPUs are only modelled."""
        return 0 if self.replay_hardware else super().reserved_gpus

    @property
    def hub_repositories(self) -> list[HubRepository]:
        """It reads only the vocabulary."""
        name = self.tokenizer or self.model
        return [HubRepository(name, self.tokenizer_revision, False)] if is_hub_name(name) else []

    def worker_arguments(self, options: Options) -> dict[str, Any]:
        return replay_arguments(self, options)

    def adapt_generation(self, request: Request, constraints: Any, generation: Generation) -> None:
        """Gives the worker a script for each choice: the request's own, or an improvised one."""
        family = self.model_family
        vocabulary = load_vocabulary(self.vocabulary_source, family)
        field = request.other_fields.get("replay")
        given = None if field is None else validate(_ReplayField, field, "replay").token_ids
        if max(given or (), default=0) >= len(vocabulary.pieces):
            raise invalid("replay.token_ids", "a token id is outside the vocabulary")
        if constraints.answer and not family.shows_answer_schema(request.adaptations.strict):
            constraints = replace(constraints, answer=AnswerFormat())  # the model could not read it
        for choice in generation.choices:
            if given is None:
                seed = crc32(generation.prompt, (choice.seed or choice.index) % 2**32)
                script = improvise(family, vocabulary, request.conversation, constraints, seed)
            else:
                script = array("i", given).tobytes()
            choice.worker_args = {"script": script}
        if generation.images:
            _replace_images_with_pads(generation, vocabulary.control["<|media_pad|>"])


def _replace_images_with_pads(generation: Generation, pad: int) -> None:
    """The replay worker has no vision encoder. The pads keep the prompt's length right, and the
    salt keeps different images apart in the prefix cache."""
    ids, start = array("i", generation.prompt), 0
    for count in generation.image_tokens:
        position = ids.index(pad, start)
        ids[position : position + 1] = array("i", [pad]) * count
        start = position + count
    generation.prompt = ids.tobytes()
    generation.salt += blake2b(b"".join(generation.images)).hexdigest()
    generation.images, generation.image_tokens = [], []
