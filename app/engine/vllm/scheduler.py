"""What runs inside vLLM's engine core process: vLLM's own scheduler, with our grammar backend.

The scheduler class is the one hook that vLLM offers into that process, and it is handed the
manager of grammars. Scheduling itself is unchanged.
"""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import xgrammar
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend, XgrammarGrammar

from app.engine.vllm.arguments import OUR_KEY
from app.engine.vllm.matcher import grammar_compiler
from app.engine.vllm.prefill_order import ShortPrefillsFirst
from app.kimi.families import FAMILIES
from app.kimi.vocabulary import load_vocabulary

BACKEND = "xgrammar"
COMPILING_THREADS = 4  # so that one slow grammar does not hold up the others


class GrammarSpec(msgspec.Struct):
    structural_tag: str
    written: list[int]  # a resumed request's matcher starts after these tokens


class ResumableBackend(XgrammarBackend):
    def __post_init__(self) -> None:
        ours = self.vllm_config.additional_config[OUR_KEY]
        family = FAMILIES[ours["family"]]
        vocabulary = load_vocabulary(ours["vocabulary"], family)
        stop_ids = vocabulary.stop_ids(family.format)
        self.compiler = grammar_compiler(vocabulary, stop_ids, self.vocab_size)

    def compile_grammar(self, request_type: Any, grammar_spec: str, **_: Any) -> XgrammarGrammar:
        spec = msgspec.json.decode(grammar_spec, type=GrammarSpec)
        compiled = self.compiler.compile_structural_tag(spec.structural_tag)
        matcher = xgrammar.GrammarMatcher(compiled)
        if not all(map(matcher.accept_token, spec.written)):
            raise ValueError("the tokens written before the failover do not fit the grammar")
        return XgrammarGrammar(vocab_size=self.vocab_size, matcher=matcher, ctx=compiled)

    def destroy(self) -> None:
        del self.compiler


class KimiScheduler(ShortPrefillsFirst):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, manager = self.vllm_config, self.structured_output_manager
        vocab_size = config.model_config.get_vocab_size()
        manager.backends[BACKEND] = ResumableBackend(config, None, vocab_size)
        manager.executor = ThreadPoolExecutor(COMPILING_THREADS)
        threading.Thread(target=_exit_with_parent, daemon=True).start()


class AsyncKimiScheduler(KimiScheduler, AsyncScheduler):
    pass


def _exit_with_parent() -> None:
    """A killed replica cannot shut its core down, and an orphan would keep the GPUs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
