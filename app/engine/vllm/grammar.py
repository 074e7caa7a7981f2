"""How a request's grammar gets to the engine core, and its masks to the workers."""

import operator
from functools import cached_property

import msgspec
import numpy as np
import numpy.typing as npt
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.core.sched.output import GrammarOutput

from app.protocol.grammar import GrammarSpec


class TurnGrammar(msgspec.Struct):
    """It travels as JSON, in the field where vLLM expects a grammar's text."""

    spec: GrammarSpec
    generated: list[int]  # the matcher starts after these, which an earlier attempt produced


def attach_grammar(parameters: SamplingParams, grammar: TurnGrammar) -> None:
    """Call this after vLLM has validated the request, or it would parse the grammar each time."""
    text = msgspec.json.encode(grammar).decode()
    parameters.structured_outputs = StructuredOutputsParams(grammar=text)


def detach_grammar(parameters: StructuredOutputsParams) -> TurnGrammar:
    """Takes out what `attach_grammar` put in, or vLLM would send it on to every worker."""
    text, parameters.grammar = parameters.grammar or "", ""
    return msgspec.json.decode(text, type=TurnGrammar)


class LocalBitmask:
    """The full array, for a worker in the core's own process, which is done with it when its call
    returns. Only the rows that changed since the last step are written."""

    def __init__(self, max_rows: int, mask_bytes: int) -> None:
        self._array = np.empty((max_rows, mask_bytes // 4), dtype=np.int32)
        self._held = [b""] * max_rows

    def holding(self, masks: list[bytes]) -> npt.NDArray[np.int32]:
        for row, mask in enumerate(masks):
            if self._held[row] is not mask:
                self._array[row], self._held[row] = np.frombuffer(mask, dtype=np.int32), mask
        return self._array[: len(masks)]


class CompactGrammarOutput(GrammarOutput):
    """A step's masks. It is pickled as the distinct rows and an index, and a worker in another
    process unpickles it as vLLM's own GrammarOutput, with the full array.

    What is pickled is never reused. vLLM's queue sends large buffers without copying them, so with
    pipeline parallelism the next micro-batch would overwrite masks that are still on their way.
    """

    def __init__(self, request_ids: list[str], masks: list[bytes], local: LocalBitmask) -> None:
        self.structured_output_request_ids = request_ids
        self._masks, self._local = masks, local

    @cached_property
    def grammar_bitmask(self) -> npt.NDArray[np.int32]:  # type: ignore[override]
        return self._local.holding(self._masks)

    def __reduce__(self) -> tuple[object, ...]:
        places: dict[bytes, int] = {}
        index = [places.setdefault(mask, len(places)) for mask in self._masks]
        rows = np.frombuffer(b"".join(places), dtype=np.int32).reshape(len(places), -1)
        return GrammarOutput, (self.structured_output_request_ids, _IndexedRows(rows, index))


class _IndexedRows:
    """Unpickles as `rows[index]`."""

    def __init__(self, rows: npt.NDArray[np.int32], index: list[int]) -> None:
        self.rows, self.index = rows, index

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self.rows, self.index)
