"""What the chat and completions writers share: a list of choices, usage and unnamed events."""

import math
from abc import abstractmethod
from array import array

from msgspec.json import encode

from app.api.writer import ReplyWriter
from app.protocol.conversation import Json
from app.protocol.events import Finish, Logprob, Usage
from app.protocol.reply_spec import ReplySpec

LOGPROBS_PER_CHUNK = 16  # keeps an SSE line short


class ChoicesWriter(ReplyWriter):
    _no_text: Json  # a choice's fields in a chunk that adds no text

    def __init__(self, spec: ReplySpec, usage: Usage, id_prefix: str, object_type: str) -> None:
        super().__init__(spec, usage)
        self._head = {
            "id": f"{id_prefix}-{spec.id}",
            "object": object_type,
            "created": spec.created,
            "model": spec.model,
        }
        start = b"data: " + encode(self._head)[:-1]
        # Each choice's chunk up to its own fields, so that a token needs no dictionary.
        self._starts = [b'%b,"choices":[{"index":%d,' % (start, i) for i in range(spec.n)]
        self._finishes: dict[int, Finish] = {}
        self._token_ids: list[list[int]] = [[] for _ in range(spec.n)]

    def token_ids(self, choice: int, ids: list[int]) -> bytes:
        """As in vLLM, a choice's first chunk of them also has the prompt's."""
        is_first = not self._token_ids[choice]
        self._token_ids[choice] += ids
        if not (ids and self.spec.stream):
            return b""
        prompt = self._prompt_ids() if is_first else {}
        entry = {"index": choice, **self._no_text, "token_ids": ids, "finish_reason": None}
        return _data(self._head | {"choices": [entry | prompt]} | prompt)

    def _prompt_ids(self) -> Json:
        """vLLM's chat has them beside the choices, and its completions inside each."""
        return {"prompt_token_ids": array("i", self.spec.options.prompt_token_ids).tolist()}

    @abstractmethod
    def _whole_choice(self, choice: int) -> Json: ...

    def close(self) -> bytes:
        if not self.spec.stream:
            choices: list[Json] = [
                {"index": choice} | self._whole_choice(choice) | self._ending(choice)
                for choice in range(self.spec.n)
            ]
            prompt = self._prompt_ids() if self.spec.options.token_ids else {}
            for entry, ids in zip(choices if prompt else (), self._token_ids, strict=False):
                entry |= {"token_ids": ids} | prompt
            return encode(self._head | {"choices": choices, "usage": self._usage()} | prompt)
        done = b"data: [DONE]\n\n"
        if not self.spec.options.include_usage:
            return done
        return _data(self._head | {"choices": [], "usage": self._usage()}) + done

    def _chunk(self, choice: int, fields: Json) -> bytes:
        if not self.spec.stream:
            return b""
        entry = {"index": choice, **fields, "finish_reason": fields.get("finish_reason")}
        usage = {"usage": fields["usage"]} if "usage" in fields else {}
        return _data(self._head | {"choices": [entry]} | usage)

    def _ending(self, choice: int) -> Json:
        finish = self._finishes[choice]
        detail = {"stop_reason": "repetition_detected"} if finish.repetition else {}  # vLLM's
        return {"finish_reason": finish.reason} | detail

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "cached_tokens": usage.cached,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def finite_logprob(entry: Logprob) -> float:
    """JSON has no NaN or infinity."""
    return entry.value if math.isfinite(entry.value) else -9999.0


def _data(document: object) -> bytes:
    return b"data: %b\n\n" % encode(document)
