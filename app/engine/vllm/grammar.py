"""Giving a request its grammar."""

import msgspec
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest

from app.engine.vllm.scheduler import BACKEND, GrammarSpec


def attach_grammar(request: EngineCoreRequest, grammar: str, generated: list[int]) -> None:
    """Call this after vLLM has validated the request, or it would parse the grammar each time.
    The matcher starts after `generated`, the tokens that a lost Engine had produced."""
    spec = msgspec.json.encode(GrammarSpec(grammar, generated)).decode()
    parameters = StructuredOutputsParams(structural_tag=spec)
    parameters._backend = BACKEND
    request.sampling_params.structured_outputs = parameters
