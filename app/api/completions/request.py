"""Reads OpenAI's completions API, with vLLM's extensions, into a `Request`."""

from pydantic import SkipValidation

from app.api import body
from app.api.body import TokenId
from app.api.fields import UNSUPPORTED_FIELDS, ChoicesFields, TopLogprobs
from app.api.reading import NeutralValues, Reading
from app.protocol.conversation import Conversation, Json, Request, Thinking
from app.protocol.errors import invalid

DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's; an explicit null means the rest of the context
_UNSUPPORTED: NeutralValues = {
    **UNSUPPORTED_FIELDS,
    **dict.fromkeys(["guided_json", "json_schema", "prompt_embeds", "structured_outputs"], ()),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
}


class CompletionsRequest(ChoicesFields):
    prompt: SkipValidation[str | list[TokenId] | list[str] | list[list[TokenId]]]
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    skip_special_tokens: bool | None = None


def read_request(document: Json, reading: Reading) -> Request:
    reading.refuse_fields(document, _UNSUPPORTED)
    source = reading.fields(CompletionsRequest, document)
    default = max(DEFAULT_MAX_TOKENS, source.min_tokens or 0)
    max_tokens = source.max_tokens if "max_tokens" in source.model_fields_set else default
    conversation = Conversation([], thinking=Thinking(enabled=False))
    request = source.request(conversation, max_tokens, reading)
    source.ask_for_choices(request, source.logprobs)
    request.sampling.prompt_logprobs = source.logprobs if source.echo else None
    request.raw_prompt = _prompt(source.prompt)
    request.echo = bool(source.echo)
    request.options.skip_special_tokens = source.skip_special_tokens is not False
    return request


def _prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise invalid("prompt", "only /v1/completions takes a list of prompts")
        prompt = prompt[0]
    if not (prompt and isinstance(prompt, str | list)):
        raise invalid("prompt", "must be a string or a list of token ids, and not empty")
    return prompt if isinstance(prompt, str) else body.validate(list[TokenId], prompt, "prompt")
