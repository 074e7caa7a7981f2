"""The sizes of Kimi's checkpoints and caches."""

from app.sizing.hardware import Layout


def test_k3_1_keeps_index_keys_beside_its_latents():
    sizes = [Layout.of(f, "", {"kv_cache_dtype": "fp8"}).kv_bytes_per_token for f in ("k3", "k3.1")]
    assert sizes == [13_824, 16_992]


def test_only_a_hybrid_models_conversations_keep_states():
    engine = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8}
    assert [Layout.of(f, "", engine).state_tokens for f in ("k2.6", "k3.1")] == [0, 98_304]
