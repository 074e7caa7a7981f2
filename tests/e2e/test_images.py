"""Images and video through vLLM's own processors for Kimi, into its scheduler. No encoder runs."""

import json
import pickle
import subprocess
import sys

import PIL.Image
import pytest
from tokenizers import Tokenizer, models

from app.standin import WORKER_VARIABLE
from loadtest.harness.servers import loopback_environment
from tests.support import ROOT, Pipeline, image_part, pipeline
from tests.unit.renderer.files import clip, data_url, saved, sideways_photo, url_part

PLACEHOLDER = "<|kimi_image_placeholder|>"
ARCHITECTURES = {
    "k2.5": ("kimi_k25", "KimiK25ForConditionalGeneration"),
    "k3.1": ("kimi_k31", "KimiK31ForConditionalGeneration"),
}


def write_checkpoint(folder, kimi):
    """vLLM's defaults for the architecture, and a tokenizer that knows only the control tokens."""
    model_type, architecture = ARCHITECTURES[kimi.family.name]
    vocabulary, pad = kimi.vocabulary, kimi.vocabulary.control["<|media_pad|>"]
    text = {"vocab_size": len(vocabulary.pieces), "max_position_embeddings": 65_536}
    config = {"model_type": model_type, "architectures": [architecture], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | {"media_placeholder_token_id": pad}))
    media = {
        "patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4,
        "in_patch_limit": kimi.family.image_patches, "patch_limit_on_one_side": 512,
        "in_patch_limit_each_frame": 4096, "in_patch_limit_video": None,
        "fixed_output_tokens": None, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
    }  # fmt: skip
    if kimi.family.format.brackets:
        media["transparent_bg_config"] = {"pattern": "gray"}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": media}))
    names = vocabulary.control_names | {1: PLACEHOLDER}
    words = {names.get(token, f"t{token}"): token for token in range(len(vocabulary.pieces))}
    tokenizer = Tokenizer(models.WordLevel(words, "t0"))
    tokenizer.add_special_tokens(list(names.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_vllm_takes_the_images_at_our_places_and_counts_them_as_we_do(family, tmp_path):
    write_checkpoint(tmp_path, pipeline(family))
    engine = {"distributed_executor_backend": "uni", "max_model_len": 65_536, "enforce_eager": True}
    kimi = Pipeline(family, model=str(tmp_path), engine=engine | {"max_num_batched_tokens": 2_048})
    clear = url_part(data_url(saved(PIL.Image.new("RGBA", (56, 56)), "PNG")))
    more = [clear]
    if kimi.family.frame_patches:  # the strip takes more tokens than vLLM's own largest image
        more += [image_part(7_168, 461), url_part(data_url(clip(2), "video/mp4"), "video_url")]

    def request(colour):
        spelled = {"type": "text", "text": f"{PLACEHOLDER} <|media_pad|>"}
        content = [spelled, image_part(560, 280, colour), sideways_photo(3_001, 1_999), *more]
        return {"messages": [{"role": "user", "content": content}]}

    generations = [kimi.job(request(c)).generation for c in ("red", "red", "blue", "red")]
    run = subprocess.run(
        [sys.executable, "-m", "tests.e2e.hand_over"],
        input=pickle.dumps((kimi.settings, generations)),
        env=loopback_environment(tmp_path) | {WORKER_VARIABLE: "replay", "HF_HUB_OFFLINE": "1"},
        cwd=ROOT,
        capture_output=True,
        timeout=600,
    )
    assert run.returncode == 0, (run.stdout[-4000:] + run.stderr[-4000:]).decode()
    first, again, other, evicted = json.loads(run.stdout.partition(b"RESULT")[2].splitlines()[0])
    prompt, pad = kimi.prompt(request("red")), kimi.vocabulary.control["<|media_pad|>"]
    counts = [picture.tokens for picture in prompt.pictures]
    assert [length for _, length in first["places"]] == counts
    assert first["grids"][1][1] > first["grids"][1][2], "the photo is taller than wide"
    decoded = [turn["decoded"] for turn in (first, again, other, evicted)]
    assert decoded == [len(counts), 0, 1, len(counts)]
    assert evicted["ids"] == first["ids"]
    assert first["patches"] == [p.tokens * (16 if p.is_video else 4) for p in prompt.pictures]
    assert first["pixels"][2] == (128 if kimi.family.format.brackets else 255), "behind `clear`"
    pads = [place for start, n in first["places"] for place in range(start, start + n)]
    assert [place for place, token in enumerate(first["ids"]) if token == pad] == pads
    assert [t for t in first["ids"] if t != pad] == [t for t in prompt.token_ids if t != pad]
    assert first["finish"] == again["finish"] == other["finish"] == "stop"
    assert other["cached"] <= pads[0] < pads[-100] < again["cached"]
