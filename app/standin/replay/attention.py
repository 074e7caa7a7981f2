"""NIXL's connector checks that both sides name the same attention backend."""

from vllm.v1.attention.backend import AttentionBackend


class NoAttention(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"
