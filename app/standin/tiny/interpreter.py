"""Making Triton's interpreter fast enough to serve. No kernel's source is changed.

Each operation of a kernel costs it tens of microseconds, nearly whatever the size of the tile. So
the kernels that walk the vocabulary or the context get wider tiles than suit a GPU.
"""

from collections.abc import Callable
from typing import Any

import triton
from triton.runtime import interpreter
from vllm.v1.attention.ops import triton_decode_attention
from vllm.v1.worker.gpu.sample import gumbel, logprob
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

_MAX_VOCABULARY_TILE, _CONTEXT_TILE = 32_768, 128


def tune_interpreter(vocabulary_size: int) -> None:
    tile = min(triton.next_power_of_2(vocabulary_size), _MAX_VOCABULARY_TILE)
    for launcher in (
        gumbel.apply_temperature,
        gumbel.gumbel_sample,
        logprob.compute_token_logprobs,
        logprob.compute_topk_scores,
        rejection_sampler_utils.rejection_sample,
    ):
        _replace_literals(launcher, {1_024: tile, 8_192: tile})
    _override_argument(triton_decode_attention._fwd_grouped_kernel_stage1, BLOCK_N=_CONTEXT_TILE)
    _patch_language_once()
    # As on a GPU, integers wrap around. The check would triple the cost of their arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter.InterpretedFunction.constexprs = ()  # a launcher of DCP's reads a compiled kernel's


def _replace_literals(function: Callable[..., object], values: dict[int, int]) -> None:
    """These launchers have their tile sizes as literals, from which they also derive the grid."""
    code = function.__code__
    constants = tuple(values.get(c, c) if type(c) is int else c for c in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)


def _override_argument(kernel: Any, **values: int) -> None:
    run = kernel.run
    kernel.run = lambda *args, **kwargs: run(*args, **kwargs | values)


def _patch_language_once() -> None:
    """At each call of a kernel or of a helper, the interpreter swaps its own functions into
    `triton.language`. Nothing is compiled in this process, so they can stay."""
    interpreter._patch_lang(gumbel._temperature_kernel.fn)
    interpreter._patch_lang(triton.language.standard.sum.fn)  # which sees `triton.language.core`
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
