"""Turning one choice of a generation into a request for vLLM's engine core."""

import asyncio
import time
from typing import Any

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import TokensInput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RepetitionDetectionParams, SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.kv_offload.cpu.hints import KV_HINTS_PROTOCOL_VERSION, RETAIN_ACTION_TYPE

from app.admission.sessions import HOLD_S
from app.config.settings import Settings
from app.engine.core import Sequence
from app.engine.vllm.grammar import TurnGrammar, attach_grammar
from app.engine.vllm.images import multimodal_input
from app.kimi.vocabulary import load_vocabulary
from app.protocol.conversation import Json, Sampling
from app.protocol.errors import ApiError, invalid, too_long
from app.protocol.messages import Choice, Generation


class Inputs:
    def __init__(self, settings: Settings, config: VllmConfig) -> None:
        self._model = config.model_config
        self._orders_queue = config.scheduler_config.policy == "priority"
        transfer = config.kv_transfer_config
        self._has_host_tier = bool(transfer and transfer.kv_connector == "OffloadingConnector")
        self.renderer = renderer_from_config(config)
        self._processor = InputProcessor(config, self.renderer)
        vocabulary = load_vocabulary(settings.vocabulary_source, settings.model_family)
        self._stop_ids = vocabulary.stop_ids(settings.model_family.format)
        self._pad = vocabulary.control.get("<|media_pad|>", -1)
        # vLLM's image cache is mirrored in the core, so images must get there in the order in
        # which they were processed.
        self.image_lock = asyncio.Lock()

    async def request(
        self, sequence: Sequence, generation: Generation, order: int
    ) -> EngineCoreRequest:
        prompt, choice = np.frombuffer(generation.prompt, dtype=np.int32), sequence.choice
        source: Any = _placeholder()
        if generation.images:
            multimodal = self._model.multimodal_config
            if not multimodal or multimodal.language_model_only:
                raise invalid("messages", "this server runs the model without its vision encoder")
            source = await multimodal_input(self.renderer, generation, prompt, self._pad)
            prompt = np.array(source["prompt_token_ids"], dtype=np.int32)
        if len(prompt) >= self._model.max_model_len:
            raise too_long(len(prompt), self._model.max_model_len)
        try:
            room = self._model.max_model_len - len(prompt)
            parameters = self._parameters(generation.sampling, choice, room)
            if sequence.kv_transfer_params:
                extra = {"kv_transfer_params": sequence.kv_transfer_params}
                parameters.extra_args = (parameters.extra_args or {}) | extra
            request = self._processor.process_inputs(
                sequence.id, source, parameters, ("generate",), arrival_time=time.time()
            )
        except (ValueError, VLLMValidationError) as error:
            raise ApiError(400, str(error), getattr(error, "parameter", None)) from None
        ids = np.concatenate((prompt, np.array(choice.generated, np.int32)))
        request.prompt_token_ids = ids  # type: ignore[assignment]
        request.external_req_id, request.cache_salt = sequence.id, generation.salt or None
        request.priority = order if self._orders_queue else 0
        if sequence.is_in_session and self._has_host_tier:
            request.kv_hints = _lease(sequence.id)
        if generation.grammar:
            grammar = TurnGrammar(generation.grammar, choice.generated)
            assert request.sampling_params
            attach_grammar(request.sampling_params, grammar)
        return request

    def release_request(self, kv_transfer_params: Json) -> EngineCoreRequest:
        """vLLM aborts it on arrival, and its KV connector then notifies the Prefill replica."""
        request_id = f"release-{kv_transfer_params['remote_request_id']}"
        extra = {"kv_transfer_params": kv_transfer_params}
        parameters = SamplingParams(max_tokens=1, extra_args=extra, detokenize=False)
        request = self._processor.process_inputs(
            request_id, _placeholder(), parameters, ("generate",), arrival_time=time.time()
        )
        request.abort_immediately = True
        return request

    def _parameters(self, sampling: Sampling, choice: Choice, room: int) -> SamplingParams:
        given = {k: v for k, v in msgspec.structs.asdict(sampling).items() if v is not None}
        max_tokens = min(given.get("max_tokens", room), room)
        min_tokens = min(given.get("min_tokens", 0), max_tokens)
        done = len(choice.generated)
        given |= {"max_tokens": max_tokens - done, "min_tokens": max(0, min_tokens - done)}
        if done:  # the lost Engine has sent them
            given.pop("prompt_logprobs", None)
        if detection := given.pop("repetition_detection", None):
            given["repetition_detection"] = RepetitionDetectionParams(**detection)
        if choice.worker_args:
            given["extra_args"] = choice.worker_args | {"written": choice.generated}
        given["seed"] = choice.seed
        return SamplingParams(
            **given,
            stop_token_ids=[] if given.get("ignore_eos") else list(self._stop_ids),
            detokenize=False,
            skip_clone=True,
        )


def _lease(request_id: str) -> KvHintsEnvelope:
    """Has the host tier evict this request's blocks last, for as long as its session keeps its
    place. Each turn has a lease of its own, so what a compaction drops runs out."""
    retain = KvHintAction("1", RETAIN_ACTION_TYPE, "1", {"lease_id": request_id, "ttl_s": HOLD_S})
    return KvHintsEnvelope(KV_HINTS_PROTOCOL_VERSION, request_id, [retain])


def _placeholder() -> TokensInput:
    """vLLM checks a list of ids one by one. The Renderer has checked ours, so vLLM validates this
    prompt, and the core gets the array."""
    return {"type": "token", "prompt_token_ids": [0]}
