"""Remote code stays at the commit of the first start, against a small hub on loopback."""

import pytest
from huggingface_hub import constants

from app.engine.vllm.pins import pinned_revisions
from tests.k8s import test_download
from tests.k8s.test_download import DRAFT, MODEL, TOKENIZER, digest, hub  # noqa: F401

TRUSTING = {"model": MODEL, "trust_remote_code": True}


@pytest.fixture(autouse=True)
def online(hub, tmp_path, monkeypatch):  # noqa: F811
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return hub


def test_a_push_to_the_branch_is_not_run_until_the_pin_is_deleted(tmp_path, monkeypatch):
    assert pinned_revisions(TRUSTING) == {"revision": digest("main")}
    monkeypatch.setattr(test_download, "digest", lambda text: digest(f"pushed to {text}"))
    assert pinned_revisions(TRUSTING) == {"revision": digest("main")}
    (pin,) = (tmp_path / "kimi-serve-pins").iterdir()
    pin.unlink()
    assert pinned_revisions(TRUSTING) == {"revision": digest("pushed to main")}


def test_a_tokenizer_and_a_draft_are_pinned_too_and_a_commit_stays():
    draft = {"model": DRAFT, "revision": "v2"}
    given = {"revision": "a" * 40, "tokenizer": TOKENIZER, "speculative_config": draft}
    assert pinned_revisions(TRUSTING | given) == {
        "revision": "a" * 40,
        "tokenizer_revision": digest("main"),
        "speculative_config": draft | {"revision": digest("v2")},
    }


def test_the_hub_is_not_asked_offline_or_without_remote_code(online, monkeypatch):
    assert pinned_revisions({"model": MODEL}) == {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pinned_revisions(TRUSTING) == {} and not online.requests
