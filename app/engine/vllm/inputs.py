"""A generation as a request for vLLM's engine core."""

import asyncio
import time
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.renderers import renderer_from_config
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from app.config.settings import Settings
from app.engine.vllm.grammar import attach_grammar
from app.engine.vllm.images import multimodal_input, repeat_pads
from app.kimi.vocabulary import load_vocabulary
from app.protocol.errors import ApiError, invalid, too_long
from app.protocol.messages import Generation


class Inputs:
    def __init__(self, settings: Settings, config: Any) -> None:
        self._model = config.model_config
        self._replaying = settings.worker == "replay"
        self.renderer = renderer_from_config(config)
        self._processor = InputProcessor(config, self.renderer)
        vocabulary = load_vocabulary(settings.vocabulary_source, settings.model_family)
        self._stop_ids = vocabulary.stop_ids(settings.model_family.format)
        self._pad = vocabulary.control.get("<|media_pad|>", -1)
        # vLLM's image cache is mirrored in the core, so images must get there in the order that
        # they were processed in.
        self.image_lock = asyncio.Lock()

    async def request(self, request_id: str, generation: Generation) -> Any:
        prompt = np.frombuffer(generation.prompt, dtype=np.int32)
        written = np.array(generation.written, dtype=np.int32)
        self._room(len(prompt) + sum(count - 1 for count in generation.image_tokens))
        salt = generation.salt
        # vLLM checks a list of ids one by one. Ours come from the vocabulary, so it gets a
        # stand-in, and the core gets the array.
        source = {"type": "token", "prompt_token_ids": [0]}
        if generation.images and self._replaying:
            prompt = repeat_pads(prompt, self._pad, generation.image_tokens)[0]
            salt += blake2b(b"".join(generation.images)).hexdigest()
        elif generation.images:
            if (
                not self._model.is_multimodal_model
                or self._model.multimodal_config.language_model_only
            ):
                raise invalid("messages", "this server runs the model without its vision encoder")
            source = await multimodal_input(self.renderer, generation, prompt, self._pad)
            prompt = np.array(source["prompt_token_ids"], dtype=np.int32)
        try:
            parameters = self._parameters(generation, self._room(len(prompt)))
            request = self._processor.process_inputs(
                request_id, source, parameters, ("generate",), arrival_time=time.time()
            )
        except (ValueError, VLLMValidationError) as error:
            raise ApiError(400, str(error), getattr(error, "parameter", None)) from None
        request.prompt_token_ids = np.concatenate((prompt, written))
        request.external_req_id, request.cache_salt = request_id, salt or None
        if generation.grammar:
            attach_grammar(request, generation.grammar, generation.written)
        return request

    def _room(self, prompt_tokens: int) -> int:
        context = self._model.max_model_len
        if prompt_tokens >= context:
            raise too_long(prompt_tokens, context)
        return context - prompt_tokens

    def _parameters(self, generation: Generation, room: int) -> SamplingParams:
        sampling = msgspec.structs.asdict(generation.sampling)
        sampling["max_tokens"] = min(sampling["max_tokens"] or room, room) - len(generation.written)
        replay = {"script": generation.script, "written": generation.written}
        return SamplingParams(
            **{name: value for name, value in sampling.items() if value is not None},
            stop_token_ids=list(self._stop_ids),
            detokenize=False,
            skip_clone=True,
            extra_args=replay if self._replaying else None,
        )
