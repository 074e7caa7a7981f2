"""A random checkpoint with the tensor names of Moonshot's, which vLLM and transformers both load,
and an EAGLE-3 draft for it."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from app.kimi.vocabulary import Vocabulary

DRAFT = "draft"  # a folder inside the checkpoint
HIDDEN, HEADS, HEAD_SIZE, QUERY_RANK = 64, 4, 32, 32
LATENT_RANK, ROPE_SIZE = 256, 64  # the smaller of the two cache shapes that vLLM's MLA takes
LAYERS, EXPERTS, MLP_SIZE, EXPERT_SIZE = 2, 8, 128, 32
VISION_HIDDEN, PATCH, MERGE, POSITIONS = 32, 14, 2, 64
# The model mostly writes one of these two, and the context decides which. The draft knows only
# them, so it is right often enough for any number of its tokens to be accepted.
FAVOURITES = (b"0", b"1")


def checkpoint_for(vocabulary: Vocabulary) -> Path:
    """Its folder in the user's cache. Replicas that start together may each make it."""
    recipe = Path(__file__).read_bytes() + repr((vocabulary.control, vocabulary.pieces)).encode()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kimi-serve"
    folder = cache / f"tiny-{hashlib.sha256(recipe).hexdigest()[:16]}"
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(prefix="unfinished-", dir=cache))
        try:
            _write(unfinished, vocabulary)
            unfinished.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return folder


class _Weights(dict[str, np.ndarray]):
    """Random tensors, large enough that one wrong token of context shows in the logprobs. Norms
    and biases are random too, so that a skipped one shows."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def normal(self, name: str, *shape: int, mean: float = 0, deviation: float = 1) -> None:
        self[name] = mean + deviation * self._random.standard_normal(shape, dtype=np.float32)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> None:
        self.normal(f"{name}.weight", outputs, inputs, deviation=1.2 * inputs**-0.5)
        if bias:
            self.normal(f"{name}.bias", outputs, deviation=0.1)

    def norm(self, name: str, size: int, *, bias: bool = False) -> None:
        self.normal(f"{name}.weight", size, mean=1, deviation=0.1)
        if bias:
            self.normal(f"{name}.bias", size, deviation=0.1)

    def mlp(self, name: str, size: int) -> None:
        self.linear(f"{name}.gate_proj", size, HIDDEN)
        self.linear(f"{name}.up_proj", size, HIDDEN)
        self.linear(f"{name}.down_proj", HIDDEN, size)

    def attention_and_norms(self, layer: str, inputs: int = HIDDEN) -> None:
        self.norm(f"{layer}.input_layernorm", HIDDEN)
        self.norm(f"{layer}.post_attention_layernorm", HIDDEN)
        name = f"{layer}.self_attn"
        self.linear(f"{name}.q_a_proj", QUERY_RANK, inputs)
        self.norm(f"{name}.q_a_layernorm", QUERY_RANK)
        self.linear(f"{name}.q_b_proj", HEADS * (HEAD_SIZE + ROPE_SIZE), QUERY_RANK)
        self.linear(f"{name}.kv_a_proj_with_mqa", LATENT_RANK + ROPE_SIZE, inputs)
        self.norm(f"{name}.kv_a_layernorm", LATENT_RANK)
        self.linear(f"{name}.kv_b_proj", HEADS * 2 * HEAD_SIZE, LATENT_RANK)
        self.linear(f"{name}.o_proj", HIDDEN, HEADS * HEAD_SIZE)


def _write(folder: Path, vocabulary: Vocabulary) -> None:
    control, favourites = vocabulary.control, list(map(vocabulary.pieces.index, FAVOURITES))
    text = _text_config(vocabulary)
    (folder / DRAFT).mkdir()
    documents = {
        "config.json": {
            "architectures": ["KimiK25ForConditionalGeneration"],
            "model_type": "kimi_k25",
            "dtype": "float32",
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": {
                "hidden_size": VISION_HIDDEN,
                "intermediate_size": MLP_SIZE,
                "num_attention_heads": 2,
                "num_hidden_layers": 1,
            },
            "projection_hidden_size": VISION_HIDDEN,
            "image_token_id": control["<|media_pad|>"],
            "vision_start_token_id": control["<|media_begin|>"],
            "vision_end_token_id": control["<|media_end|>"],
        },
        "preprocessor_config.json": {"media_proc_cfg": _MEDIA},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "[EOS]",
        },
        f"{DRAFT}/config.json": text
        | {
            "architectures": ["Eagle3DeepseekV2ForCausalLM"],
            "num_hidden_layers": 1,
            "draft_vocab_size": len(favourites),
            "eagle_aux_hidden_state_layer_ids": [1],  # what that layer reads
            "num_aux_hidden_states": 1,
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2))
    # vLLM gets token ids from the Renderer. It asks its own tokenizer only for control tokens.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(control, unk_token="[UNK]"))
    tokenizer.add_special_tokens(list(control))
    tokenizer.save(str(folder / "tokenizer.json"))
    target = _language_model(len(vocabulary.pieces), favourites) | _vision_tower()
    save_file(target, folder / "model.safetensors", {"format": "pt"})
    save_file(_draft(favourites), folder / DRAFT / "model.safetensors", {"format": "pt"})


_MEDIA = {
    "patch_size": PATCH,
    "merge_kernel_size": MERGE,
    "temporal_merge_kernel_size": 4,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "in_patch_limit": 16_384,
    "in_patch_limit_each_frame": 4_096,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": 512,
    "fixed_output_tokens": None,
}


def _text_config(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "kimi_k2",
        "dtype": "float32",
        "vocab_size": len(vocabulary.pieces),
        "bos_token_id": vocabulary.control["[BOS]"],
        "eos_token_id": vocabulary.control["<|im_end|>"],
        "tie_word_embeddings": False,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP_SIZE,
        "moe_intermediate_size": EXPERT_SIZE,
        "num_hidden_layers": LAYERS,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 0,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "q_lora_rank": QUERY_RANK,
        "kv_lora_rank": LATENT_RANK,
        "qk_nope_head_dim": HEAD_SIZE,
        "qk_rope_head_dim": ROPE_SIZE,
        "v_head_dim": HEAD_SIZE,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-6,  # transformers has this in the latent norms, whatever the config says
        # The rest is as in K2.6.
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.827,
        "max_position_embeddings": 262_144,
        "rope_theta": 50_000.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 64.0,
            "original_max_position_embeddings": 4_096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    }


def _language_model(vocabulary_size: int, favourites: list[int]) -> _Weights:
    weights, model = _Weights(seed=0), "language_model.model"
    for index in range(LAYERS):
        layer = f"{model}.layers.{index}"
        weights.attention_and_norms(layer)
        if index == 0:
            weights.mlp(f"{layer}.mlp", MLP_SIZE)
            continue
        weights.linear(f"{layer}.mlp.gate", EXPERTS, HIDDEN)
        weights.normal(f"{layer}.mlp.gate.e_score_correction_bias", EXPERTS, deviation=0.05)
        for expert in ("shared_experts", *(f"experts.{i}" for i in range(EXPERTS))):
            weights.mlp(f"{layer}.mlp.{expert}", EXPERT_SIZE)
    weights.norm(f"{model}.norm", HIDDEN)
    weights.normal(f"{model}.embed_tokens.weight", vocabulary_size, HIDDEN)
    head = "language_model.lm_head.weight"
    weights.normal(head, vocabulary_size, HIDDEN, deviation=0.5 * HIDDEN**-0.5)
    weights[head][favourites] = np.outer([16, -16], weights[head][favourites[0]])
    return weights


def _vision_tower() -> _Weights:
    weights, size, block = _Weights(seed=1), VISION_HIDDEN, "vision_tower.encoder.blocks.0"
    patches = "vision_tower.patch_embed"
    weights.normal(f"{patches}.proj.weight", size, 3, PATCH, PATCH, deviation=1 / PATCH)
    weights.normal(f"{patches}.proj.bias", size, deviation=0.1)
    weights.normal(f"{patches}.pos_emb.weight", POSITIONS, POSITIONS, size, deviation=0.3)
    for norm in (f"{block}.norm0", f"{block}.norm1", "vision_tower.encoder.final_layernorm"):
        weights.norm(norm, size, bias=True)
    weights.linear(f"{block}.wqkv", 3 * size, size, bias=True)
    weights.linear(f"{block}.wo", size, size, bias=True)
    weights.linear(f"{block}.mlp.fc0", MLP_SIZE, size, bias=True)
    weights.linear(f"{block}.mlp.fc1", size, MLP_SIZE, bias=True)
    merged = size * MERGE**2
    weights.norm("mm_projector.pre_norm", size, bias=True)
    weights.linear("mm_projector.proj.0", merged, merged, bias=True)
    weights.linear("mm_projector.proj.2", HIDDEN, merged, bias=True)
    return weights


def _draft(favourites: list[int]) -> _Weights:
    weights = _Weights(seed=2)
    weights.linear("fc", HIDDEN, HIDDEN)
    weights.norm("midlayer.hidden_norm", HIDDEN)
    weights.attention_and_norms("midlayer", inputs=2 * HIDDEN)  # an embedding and a hidden state
    weights.mlp("midlayer.mlp", MLP_SIZE)
    weights.norm("norm", HIDDEN)
    weights.linear("lm_head", len(favourites), HIDDEN)
    weights["d2t"] = np.array(favourites) - np.arange(len(favourites))
    return weights
