"""How a request's grammar gets to the engine core, and its masks to the workers."""

import json
import operator
from functools import cached_property

import numpy as np
import numpy.typing as npt
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.engine import EngineCoreRequest


def attach_grammar(request: EngineCoreRequest, grammar: str, generated: list[int]) -> None:
    """Call this after vLLM has validated the request, or it would parse the grammar each time.
    The matcher starts after `generated`, the tokens that a lost Engine had produced."""
    text = f"{json.dumps(generated)}\n{grammar}"
    request.sampling_params.structured_outputs = StructuredOutputsParams(grammar=text)


def detach_grammar(parameters: StructuredOutputsParams) -> tuple[str, list[int]]:
    """Takes out what `attach_grammar` put in, or vLLM would send it on to every worker."""
    generated, _, grammar = parameters.grammar.partition("\n")
    parameters.grammar = ""
    return grammar, json.loads(generated)


class CompactGrammarOutput(GrammarOutput):
    """A step's masks, as the distinct rows and an index. A worker in another process unpickles it
    as vLLM's own GrammarOutput, with the full array.

    No buffer is reused. vLLM's queue sends large buffers without copying them, so with pipeline
    parallelism the next micro-batch would overwrite masks that are still on their way.
    """

    def __init__(self, request_ids: list[str], masks: list[bytes]) -> None:
        self.structured_output_request_ids = request_ids
        places: dict[bytes, int] = {}
        index = [places.setdefault(mask, len(places)) for mask in masks]
        rows = np.frombuffer(b"".join(places), dtype=np.int32).reshape(len(places), -1)
        self._rows = _IndexedRows(rows, index)

    @cached_property
    def grammar_bitmask(self) -> npt.NDArray[np.int32]:
        """For a worker in this process."""
        return self._rows.rows[self._rows.index]

    def __reduce__(self) -> tuple[object, ...]:
        return GrammarOutput, (self.structured_output_request_ids, self._rows)


class _IndexedRows:
    """Unpickles as `rows[index]`."""

    def __init__(self, rows: npt.NDArray[np.int32], index: list[int]) -> None:
        self.rows, self.index = rows, index

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self.rows, self.index)
