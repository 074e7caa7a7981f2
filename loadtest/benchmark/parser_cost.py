"""The parser alone, against vLLM's detokenizer and parser, fed one token at a time."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from app.kimi.families import FAMILIES
from app.kimi.formats import K2, State
from app.kimi.output.calls import CallIds
from app.kimi.output.parser import TurnParser
from app.kimi.output.toolset import Toolset
from app.kimi.vocabulary import Vocabulary, load_vocabulary
from app.protocol.events import Kind
from loadtest.inputs.scripts import write_file_script
from loadtest.inputs.workload import tools

SIZES = (1_000, 10_000, 100_000)
TOOLS = tools(16)


def _ours(vocabulary: Vocabulary, ids: list[int]) -> str:
    toolset = Toolset({t["function"]["name"]: t["function"]["parameters"] for t in TOOLS}, 50_000)
    parser = TurnParser(K2, vocabulary, State.REASONING, toolset, CallIds([], "", False))
    events = [event for token in ids for event in parser.feed([token])]
    return "".join(e.text for e in events + parser.finish(False)[0] if e.kind is Kind.ARGUMENTS)


def _vllm(tokenizer: Any, prompt: list[int], ids: list[int]) -> str:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    body = {"messages": [], "tools": TOOLS, "tool_choice": "auto", "stream": True}
    request = ChatCompletionRequest.model_validate(body)
    parser_class: Any = ParserManager.get_parser("kimi_k2", "kimi_k2", True)
    parser = parser_class(tokenizer, request.tools)
    sampling = SamplingParams(skip_special_tokens=False)
    core_request = EngineCoreRequest("r", prompt, None, sampling, None, 0.0, None, None, None)
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, core_request)
    fragments = []
    for count, token in enumerate(ids, 1):
        last = count == len(ids)
        detokenizer.update([token], last)
        text = detokenizer.get_next_output_text(last, delta=True)
        delta = parser.parse_delta(text, [token], request, prompt, finished=last)
        fragments += [call.function.arguments or "" for call in (delta.tool_calls if delta else ())]
    return "".join(fragments)


def parser_cost(model: Path) -> dict[str, dict[str, float]]:
    """Microseconds per token, by the length of the call. Short calls take the best of five runs."""
    from vllm.tokenizers import get_tokenizer

    vocabulary = load_vocabulary(str(model), FAMILIES["k2.5"])
    tokenizer = get_tokenizer(model, trust_remote_code=True)
    parsers: dict[str, Callable[[list[int]], str]] = {
        "ours": partial(_ours, vocabulary),
        "vllm": partial(_vllm, tokenizer, [vocabulary.control["<think>"]]),
    }
    costs: dict[str, dict[str, float]] = {}
    for size in SIZES:
        script = write_file_script(vocabulary, 5, size)
        for name, parse in parsers.items():
            times = []
            for _ in range(5 if size < SIZES[-1] else 1):
                start = time.process_time()
                arguments = parse(script.ids)
                times.append(time.process_time() - start)
                if json.loads(arguments) != script.arguments:
                    raise AssertionError(f"{name} parsed the call wrongly")
            costs.setdefault(f"{size:,}", {})[name] = min(times) / len(script.ids) * 1e6
    return costs
