"""Stand-ins for the two CUDA backends that decode on Hopper. Each declares what the real one can
batch, so vLLM builds the same metadata, and PyTorch then reads the paged cache as that says."""

from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens


class TorchMLAImpl(TritonMLAImpl):
    def forward_mqa(
        self, q: Any, cache: torch.Tensor, metadata: MLACommonMetadata, layer: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and the log of each softmax's sum, by which DCP merges its ranks."""
        queries = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        decode, bounds = metadata.decode, metadata.query_start_loc[: metadata.num_decodes + 1]
        assert decode is not None
        owners = torch.repeat_interleave(bounds.diff())
        later_tokens = bounds[1:][owners] - 1 - torch.arange(len(owners))
        if decode.dcp_tot_seq_lens is None:
            lengths = decode.seq_lens[owners] - later_tokens
        else:
            unsharded = decode.dcp_tot_seq_lens[owners] - later_tokens
            lengths = get_dcp_local_seq_lens(unsharded, self.dcp_world_size, self.dcp_rank)
        outputs, sums = [], []
        for query, owner, length in zip(queries, owners, lengths.tolist(), strict=True):
            blocks = decode.block_table[owner, : -(-length // cache.shape[1])]
            keys = cache[blocks].flatten(0, 1)[:length]
            scores = self.scale * query @ keys.T
            outputs.append(scores.softmax(-1) @ keys[:, : self.kv_lora_rank])
            sums.append(scores.logsumexp(-1))
        return torch.stack(outputs), torch.stack(sums)


class FlashMLA(TritonMLABackend):
    """Like TRITON_MLA, it decodes requests of one query length, and under DCP of one token."""

    @staticmethod
    def get_impl_cls() -> type:
        return TorchMLAImpl


class _RaggedBuilder(MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["supports_dcp_with_varlen"] = True
        super().__init__(*args, **kwargs)


class FlashAttnMLA(FlashMLA):
    """It verifies any number of drafts for each request, under DCP too."""

    @staticmethod
    def get_builder_cls() -> type:
        return _RaggedBuilder
