"""Everything that crosses between deployments."""

from typing import Literal

from msgspec import Struct

from app.kimi.formats import State
from app.protocol.conversation import Json, Sampling
from app.protocol.errors import ApiError


class Affinity(Struct):
    """Keys that send a conversation back to the replica that has cached it."""

    conversation: int  # the same in every turn
    previous_turn: int = 0
    this_turn: int = 0


class Address(Struct):
    """Where a callee sends one stream's batches."""

    host: str
    port: int
    secret: bytes
    stream: int


class Submission(Struct):
    """Ingress to Renderer: a request as it arrived."""

    id: str
    api: str
    body: bytes
    salt: str  # keeps one API key's caches apart from another's


class Generation(Struct):
    """For the Engine: one sequence to generate."""

    id: str
    prompt: bytes  # 32-bit ids, with one pad for each image
    sampling: Sampling
    grammar: str | None
    salt: str
    images: list[bytes]
    image_tokens: list[int]
    script: bytes | None  # 32-bit ids, for the replay worker
    written: list[int] = []  # by an Engine that was lost


class ReplySpec(Struct):
    """For the Parser: how to read the tokens and word the reply."""

    id: str
    api: str
    model: str
    created: int
    stream: bool
    n: int
    options: Json
    start: State
    tools: bytes  # JSON: each tool's parameters, by name
    max_calls: int | None
    history_ids: list[str]
    stop: list[str]
    uncounted_tokens: int


class Job(Struct):
    """Renderer to Parser, through the Ingress."""

    reply: ReplySpec
    generations: list[Generation]  # one for each choice
    affinity: Affinity


class Failure(Struct, array_like=True):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def error(self) -> ApiError:
        return ApiError(self.status, self.message, self.param, self.code)


class Step(Struct, array_like=True, omit_defaults=True, gc=False):
    """Engine to Parser: what one sequence has gained since the last batch."""

    stream: int
    tokens: list[int]
    end: bool = False
    finish: Literal["stop", "length"] | None = None
    prompt_tokens: int | None = None  # in the first step, which says the request was admitted
    cached_tokens: int | None = None
    logprobs: list[tuple[list[int], list[float]]] | None = None  # the sampled token, then the top
    failure: Failure | None = None


class Piece(Struct, array_like=True, omit_defaults=True, gc=False):
    """Parser to Ingress: bytes for the client, and the step that gave them."""

    stream: int
    data: bytes
    entry: bytes = b""  # for the journal
    first_token: bool = False
    end: bool = False
    failure: Failure | None = None
