"""The arguments and results of the handle calls between stages. `stream.py` has what is sent
while a call is open."""

from typing import Self

from msgspec import Struct

from app.protocol.context import RequestContext
from app.protocol.conversation import Json, Sampling
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.reply_spec import ReplySpec


class Affinity(Struct):
    """Hashes that identify a conversation and its turns. Zero means that there is none."""

    conversation: int = 0  # the same in every turn
    previous_turn: int = 0  # the `this_turn` of the request that this one follows
    this_turn: int = 0


class Submission(Struct):
    """Ingress to Renderer: a request as it arrived."""

    context: RequestContext
    api: str
    body: bytes
    context_length: int | None = None  # the model's; unknown until an Engine has loaded it
    count_only: bool = False  # `tokenize` then returns the count without the token ids


class Choice(Struct):
    """One of a request's `n` sequences."""

    index: int
    seed: int | None = None
    worker_args: Json = {}  # vLLM's `SamplingParams.extra_args`
    generated: list[int] = []  # the tokens that a lost Engine had produced


class Generation(Struct):
    """What an Engine generates from. All the choices share the prompt and the grammar."""

    prompt: bytes  # 32-bit token ids, with one pad token for each image
    sampling: Sampling
    grammar: str | None
    salt: str
    images: list[bytes]
    image_tokens: list[int]
    choices: list[Choice]

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) // 4 + sum(count - 1 for count in self.image_tokens)


class Job(Struct):
    """Renderer to Parser, through the Ingress: a rendered request."""

    context: RequestContext
    reply: ReplySpec
    generation: Generation
    affinity: Affinity
    priority: int = 0  # the caller's, or the request's own if that is lower
    adaptations: list[str] = []  # what the Renderer left out of the request, or replaced


class EngineRequest(Struct):
    """Parser to Engine, or Engine to Prefill: one attempt at a job's unfinished choices."""

    context: RequestContext
    generation: Generation
    affinity: Affinity
    priority: int = 0
    resumed: bool = False  # another Engine had admitted it, so this one may not refuse it
    wait_s: float = 0.0  # how long it may wait here for a place in the KV cache


class EngineInfo(Struct):
    context_length: int
    cache_tokens: int


class Failure(Struct, array_like=True):
    """An `ApiError` as data. Serve would log a raised one, and its message may quote the caller."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None  # an `ErrorCode`

    @classmethod
    def of(cls, error: ApiError) -> Self:
        return cls(error.status, error.message, error.param, error.code)

    def error(self) -> ApiError:
        code = ErrorCode(self.code) if self.code else None
        return ApiError(self.status, self.message, self.param, code)
