"""Which family a checkpoint is taken for."""

import json

import pytest

from app.kimi.families import family_from_name
from tests.support import HELLO, WEATHER, pipeline

SNAPSHOT = "snapshots/" + "3f" * 20


@pytest.mark.parametrize(
    ("checkpoint", "family"),
    [
        ("moonshotai/Kimi-K2-Instruct-0905", "k2"),
        ("RedHatAI/Kimi-K2-Instruct-quantized.w4a16", "k2"),
        ("nvidia/Kimi-K2-Thinking-NVFP4", "k2-thinking"),
        ("amd/Kimi-K2.5-MXFP4", "k2.5"),
        ("/models/moonshotai_kimi_k2_6/", "k2.6"),
        ("/models/Kimi-K2.6/int4", "k2.6"),
        (f"/hub/models--moonshotai--Kimi-K2.7-Code/{SNAPSHOT}", "k2.7"),
        ("/srv/kimi-k3/Kimi-K2.6", "k2.6"),
        ("moonshotai/Kimi-K3", "k3"),
        ("someone/Kimi-K3-4bit", "k3"),
        ("moonshotai/Kimi-K3.1-Pro", "k3.1"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2"),
        ("moonshotai/Kimi-K3.2", None),
        ("moonshotai/Kimi-K3.10-Pro", None),
        ("moonshotai/Kimi-K3.1-Flash", None),
        ("moonshotai/Kimi-K3-Mini", None),
        ("moonshotai/Kimi-K30", None),
        ("moonshotai/Kimi-K2.8", None),
        ("moonshotai/Kimi-K2.55", None),
        ("moonshotai/Kimi-K2.5.1", None),
        ("kimi-k3-fans/Llama-3", None),
        ("/models/Kimi-K2.6/Kimi-K4", None),
    ],
)
def test_a_name_counts_only_if_it_is_a_known_models_or_a_copys(checkpoint, family):
    assert family_from_name(checkpoint) == family


@pytest.mark.parametrize(
    ("name", "model_type", "family"),
    [
        ("Kimi-K2.6-our-finetune", "kimi_k25", "k2.6"),
        ("Kimi-K2.6-eagle3", "llama", None),
        ("production", "kimi_k3", "k3"),
        ("production", "kimi_k31", "k3.1"),
        ("production", "kimi_k25", None),
        ("production", "llama", None),
        ("Kimi-K3.2", "kimi_k3", None),
        ("Kimi-K3", "kimi_k31", None),
    ],
)
def test_a_folders_config_must_agree_with_its_name(tmp_path, name, model_type, family):
    (tmp_path / name).mkdir()
    (tmp_path / name / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert family_from_name(str(tmp_path / name)) == family


def test_k3_1_has_k3s_prompt_and_one_more_effort():
    request = {"messages": HELLO, "tools": [WEATHER]}
    assert pipeline("k3.1").text(request) == pipeline("k3").text(request)
    assert "effort=medium`" in pipeline("k3.1").text(request | {"reasoning_effort": "medium"})
