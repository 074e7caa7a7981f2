"""What travels with a request through every stage."""

from msgspec import Struct


class Caller(Struct, frozen=True):
    """Whose API key the request carried."""

    name: str = "anonymous"
    cache_salt: str = ""  # callers with different salts share no cached prompts
    priority: int = 0  # higher goes first
    strict_api: bool = False


class RequestContext(Struct, frozen=True):
    id: str
    caller: Caller = Caller()
    traceparent: str = ""  # W3C trace context of the Ingress's span; empty when tracing is off
    session_names: tuple[bytes, ...] = ()  # from its headers; a parent's comes last
    patience_s: float = 0.0  # from `Prefer: wait=N`
