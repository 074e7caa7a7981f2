"""Errors for the client, each with its HTTP status, and errors for the operator."""

from enum import StrEnum


class ErrorCode(StrEnum):
    """The `code` of an error's body."""

    CANCELLED = "cancelled"  # through `/admin`
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    FAILOVER_EXHAUSTED = "failover_exhausted"
    FORBIDDEN = "forbidden"
    INSUFFICIENT_QUOTA = "insufficient_quota"  # a key's monthly budget
    INVALID_API_KEY = "invalid_api_key"
    LIMIT_EXCEEDED = "limit_exceeded"
    MODEL_NOT_FOUND = "model_not_found"
    OVERLOADED = "overloaded"
    PREVIOUS_RESPONSE_NOT_FOUND = "previous_response_not_found"
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded"  # a key's quota
    SERVER_FULL = "server_full"  # a new session has to wait for a place
    SHUTTING_DOWN = "shutting_down"
    STORE_UNAVAILABLE = "store_unavailable"
    UNAVAILABLE = "unavailable"
    UNSUPPORTED = "unsupported"
    UPLOAD_TIMEOUT = "upload_timeout"


class ApiError(Exception):
    """A failure to report to the client. `param` names the field at fault."""

    retry_after_s = 1  # for a 429 or a 503

    def __init__(
        self, status: int, message: str, param: str | None = None, code: ErrorCode | None = None
    ) -> None:
        super().__init__(status, message, param, code)  # so that it survives pickling
        self.status, self.message, self.param, self.code = status, message, param, code

    def __str__(self) -> str:
        return self.message


class ConfigError(Exception):
    """A setting or a file that the operator has to correct."""


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param)


def over_limit(param: str, limit_name: str, limit: int) -> ApiError:
    return ApiError(
        400,
        f"{param}: over the limit of {limit} (limits.{limit_name})",
        param,
        ErrorCode.LIMIT_EXCEEDED,
    )


def overloaded() -> ApiError:
    return ApiError(429, "The server is at capacity. Retry shortly.", code=ErrorCode.OVERLOADED)


def too_long(prompt_tokens: int, context: int) -> ApiError:
    """Agents compact their history when they see OpenAI's or Anthropic's wording, so use both."""
    message = (
        f"prompt is too long: {prompt_tokens} tokens > {context - 1} maximum. "
        f"This model's maximum context length is {context} tokens. However, your messages "
        f"resulted in {prompt_tokens} tokens. Please reduce the length of the messages."
    )
    return ApiError(400, message, "messages", ErrorCode.CONTEXT_LENGTH_EXCEEDED)
