"""How many tokens an Engine's KV cache holds, in each tier."""

from dataclasses import dataclass

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.utils.torch_utils import get_kv_cache_torch_dtype
from vllm.v1.engine import KVCacheGroupMetadata

SAVED_STATES = 2  # those of a conversation's last turn, and of the one before


@dataclass(frozen=True)
class CacheSize:
    gpu_tokens: int
    offload_tokens: int  # 0 without offload, or when the connector's store has a size of its own

    @property
    def tokens(self) -> int:
        """The tiers do not add up: host memory also holds a copy of what the GPUs hold."""
        return max(self.gpu_tokens, self.offload_tokens)


def cache_size(config: VllmConfig) -> CacheSize:
    """Call this after the engine core has started, which writes its own count to `config`. That
    count allows for DCP, pipeline stages and a draft model, but see `state_tokens`."""
    gpu_tokens = config.cache_config.kv_cache_size_tokens
    if gpu_tokens is None:
        raise RuntimeError("vLLM's engine core has not reported the size of its KV cache")
    return CacheSize(gpu_tokens, _offload_bytes(config) // _offloaded_bytes_per_token(config))


def state_tokens(groups: list[KVCacheGroupMetadata]) -> int:
    """What a conversation takes of a hybrid model's cache besides its tokens, in either tier.

    vLLM's count allows for one request's recurrent states per context length. But each saved state
    takes a block of every recurrent group, and each turn leaves another among the least recently
    used blocks. A conversation's last block is also only partly full.
    """
    recurrent = sum(group.kind == "mamba" for group in groups)
    attention = [group.block_size for group in groups if group.kind != "mamba"]
    return (SAVED_STATES * recurrent + 2) * max(attention) if recurrent else 0


def _offload_bytes(config: VllmConfig) -> int:
    """vLLM's two host-memory connectors share this key, and `kv_offloading_size` sets it."""
    transfer = config.kv_transfer_config
    extra = transfer.kv_connector_extra_config if transfer else {}
    if per_rank := extra.get("cpu_bytes_to_use_per_rank"):
        return int(per_rank) * config.parallel_config.world_size
    return int(extra.get("cpu_bytes_to_use", 0))


def _offloaded_bytes_per_token(config: VllmConfig) -> int:
    """Summed over all ranks. K3's recurrent states are left out, since they are not per token."""
    parallel, speculation = config.parallel_config, config.speculative_config
    models = [config.model_config]
    draft = speculation and speculation.draft_model_config
    if draft and draft.model != config.model_config.model:  # ngram names the model itself
        models.append(draft)
    dtype = get_kv_cache_torch_dtype(config.cache_config.cache_dtype, config.model_config.dtype)
    values_per_rank = sum(_attention_layers(m) * _values_per_layer(m, parallel) for m in models)
    copies = parallel.tensor_parallel_size // parallel.decode_context_parallel_size
    return values_per_rank * dtype.itemsize * (1 if _ranks_share_one_copy(config) else copies)


def _values_per_layer(model: ModelConfig, parallel: ParallelConfig) -> int:
    """Per token and rank. vLLM's `use_mla` is false for some draft models that do use MLA."""
    shape = model.hf_text_config
    if latent := getattr(shape, "kv_lora_rank", None):
        return latent + shape.qk_rope_head_dim
    return 2 * model.get_num_kv_heads(parallel) * model.get_head_size()


def _attention_layers(model: ModelConfig) -> int:
    if hybrid := getattr(model.hf_text_config, "linear_attn_config", None):
        return len(hybrid["full_attn_layers"])
    return model.get_total_num_hidden_layers()


def _ranks_share_one_copy(config: VllmConfig) -> bool:
    """`OffloadingConnector` deduplicates MLA's cache only under plain TP with the mp executor."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    return (
        transfer is not None
        and transfer.kv_connector == "OffloadingConnector"
        and config.model_config.use_mla
        and not config.model_config.is_hybrid
        and parallel.distributed_executor_backend == "mp"
        and parallel.world_size == parallel.tensor_parallel_size
        and parallel.decode_context_parallel_size == 1
    )
