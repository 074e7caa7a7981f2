"""PyTorch in place of the CUDA kernels for which vLLM has no fallback, and the choice of its
fallbacks where it does not make that itself."""

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.v1.attention.ops import merge_attn_states, triton_merge_attn_states
from vllm.v1.sample.ops import topk_topp_sampler


def replace_cuda_kernels() -> None:
    _custom_ops.concat_and_cache_mla = _cache_latents
    _custom_ops.cp_gather_cache = _custom_ops.gather_and_maybe_dequant_cache = _gather_latents
    UnquantizedFusedMoEMethod.is_monolithic = False  # vLLM's router then chooses the experts
    UnquantizedFusedMoEMethod.forward_native = staticmethod(_apply_experts)
    # The interpreter runs a program for each token and head of the first, and fails on the second.
    triton_merge_attn_states.merge_attn_states = merge_attn_states._merge_attn_states_torch
    topk_topp_sampler.HAS_TRITON = False


def _cache_latents(kv_c: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor, **_: object) -> None:
    """A negative slot is padding, or a token that another DCP rank keeps."""
    (tokens,) = torch.where(slots >= 0)
    blocks, offsets = torch.unravel_index(slots[tokens], cache.shape[:2])
    cache[blocks, offsets] = torch.hstack((kv_c[tokens], k_pe[tokens]))


def _gather_latents(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    seq_starts: Tensor,
    **_: object,
) -> None:
    owners = torch.repeat_interleave(cu_seq_lens.diff())
    positions = torch.arange(len(owners)) - cu_seq_lens[owners] + seq_starts[owners]
    block_size = src_cache.shape[1]
    blocks = block_table[owners, positions // block_size]
    dst[: len(owners)] = src_cache[blocks, positions % block_size]


def _apply_experts(
    layer: torch.nn.Module, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object
) -> Tensor:
    output = torch.zeros_like(x)
    for expert in topk_ids.unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        gate, up = (x[tokens] @ layer.w13_weight[expert].T).chunk(2, dim=1)
        result = (torch.nn.functional.silu(gate) * up) @ layer.w2_weight[expert].T
        output.index_add_(0, tokens, result * topk_weights[tokens, choices, None])
    return output
