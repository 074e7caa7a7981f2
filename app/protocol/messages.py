"""The arguments and results of the handle calls between stages. `stream.py` has what is sent
while a call is open."""

from typing import Self

from msgspec import Struct, field

from app.protocol.context import RequestContext
from app.protocol.conversation import Json, Sampling
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.grammar import GrammarSpec
from app.protocol.reply_spec import ReplySpec


class Affinity(Struct):
    """Hashes that identify a request's session and its history. Zero means that there is none."""

    conversation: int = 0  # of its opening messages, which forks and edits keep
    previous_turn: int = 0  # the `this_turn` of the request that this one follows
    this_turn: int = 0
    names: tuple[int, ...] = ()  # of the session, as the client gives them; a parent's comes last

    @property
    def keys(self) -> list[int]:
        """By which its session is looked up, the most specific first."""
        keys = self.this_turn, self.previous_turn, self.conversation, *self.names
        return [key for key in keys if key]

    @property
    def routing_key(self) -> int:
        return self.names[-1] if self.names else self.conversation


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
    grammar: GrammarSpec | None
    salt: str
    images: list[bytes]
    image_tokens: list[int]
    choices: list[Choice]

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) // 4 + sum(count - 1 for count in self.image_tokens)

    @property
    def size(self) -> int:
        """In bytes."""
        grammar = len(self.grammar.lark) if self.grammar else 0
        return len(self.prompt) + grammar + sum(map(len, self.images))


class Job(Struct):
    """Renderer to Parser, through the Ingress: a rendered request."""

    context: RequestContext
    reply: ReplySpec
    generation: Generation
    affinity: Affinity
    family: str  # of the model that it was rendered for, which a rollout can change
    priority: int = 0  # the caller's, or the request's own if that is lower
    adaptations: list[str] = []  # what the Renderer left out of the request, or replaced


class Ticket(Struct):
    """Says where a request's session lives. An empty one is for a request that takes no place."""

    session: int = 0
    engine: str = ""
    is_fresh: bool = False  # the owner has just said so; otherwise the Parser remembered it
    is_new: bool = False  # it is the session's first turn, which a full batch may refuse


class EngineRequest(Struct):
    """Parser to Engine, or Engine to Prefill: one attempt at a job's unfinished choices."""

    context: RequestContext
    generation: Generation
    affinity: Affinity
    family: str
    priority: int = 0
    ticket: Ticket = field(default_factory=Ticket)
    resumed: bool = False  # another Engine had begun it, so this one may not refuse it


class EngineInfo(Struct):
    context_length: int
    cache_tokens: int
    state_tokens: int = 0  # the cache that a hybrid model's conversation takes besides its tokens
    gpu_cache_tokens: int = 0
    host_cache_tokens: int = 0
    gpu: str = ""  # the name of the first on its node
    replicas: int = 1  # how many Engines the Parser that asked could reach


class Failure(Struct, array_like=True):
    """An `ApiError` as data. Serve would log a raised one, and its message may quote the caller."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None  # an `ErrorCode`
    retry_after_s: int = 1

    @classmethod
    def of(cls, error: ApiError) -> Self:
        return cls(error.status, error.message, error.param, error.code, error.retry_after_s)

    def error(self) -> ApiError:
        code = ErrorCode(self.code) if self.code else None
        error = ApiError(self.status, self.message, self.param, code)
        error.retry_after_s = self.retry_after_s
        return error
