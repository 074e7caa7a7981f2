"""The route table, CORS, and the page of the whole cluster's metrics."""

import anthropic
import openai
import pytest

from app.api.registry import APIS
from app.config.settings import load_settings
from app.ingress.telemetry.cluster_metrics import ClusterMetrics, merge
from app.protocol.errors import ConfigError
from loadtest.harness.servers import free_port
from tests.unit.ingress.harness import CHAT, Ingress

ORIGIN = "https://app.example"


async def test_every_api_has_its_route_and_its_own_error_format(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "key")
    ingress = Ingress()
    for api in APIS.values():
        assert (await ingress.request(path=api.path, key="key")).turn
    assert (await ingress.request(path="/v1/messages")).json()["type"] == "error"
    assert (await ingress.request()).json()["error"]["code"] == "invalid_api_key"


async def test_only_health_needs_no_key(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "key")
    ingress = Ingress()
    for path in ("/v1/models", "/v1/models/kimi", "/version", "/openapi.json", "/metrics", "/no"):
        assert (await ingress.get(path)).status == 401
    assert [(await ingress.get("/health", method)).status for method in ("GET", "HEAD")] == [
        200
    ] * 2
    ingress.stages.healthy = False
    assert (await ingress.get("/health", "HEAD")).status == 503


async def test_a_wrong_path_or_method_is_told_the_right_ones():
    ingress = Ingress()
    unknown, wrong = await ingress.request(path="/chat/completions"), await ingress.get(CHAT)
    assert unknown.status == 404 and CHAT in unknown.json()["error"]["message"]
    assert (wrong.status, wrong.headers["allow"]) == (405, "POST")


async def test_the_token_routes_answer_in_their_own_formats():
    ingress = Ingress()
    for path, answer in {
        "/tokenize": {"count": 2, "max_model_len": 4096, "tokens": [1, 2, 3]},
        "/v1/tokenizers/estimate-token-count": {"data": {"total_tokens": 2}},
        "/detokenize": {"prompt": "text"},
        "/v1/messages/count_tokens": {"input_tokens": 2},
    }.items():
        assert (await ingress.request(path=path)).json() == answer
    assert (await ingress.get("/tokenizer_info")).json()["eos_token"] == "<|im_end|>"


async def test_the_models_fit_both_sdks_and_any_served_name_can_be_retrieved():
    ingress = Ingress(served_model_name=["kimi", "moonshotai/Kimi-K2.6", "claude-*"])
    listed = (await ingress.get("/v1/models")).json()["data"]
    assert [model["id"] for model in listed] == ["kimi", "moonshotai/Kimi-K2.6"]
    for name in ("moonshotai/Kimi-K2.6", "claude-haiku-4-5"):
        model = (await ingress.get(f"/v1/models/{name}")).json()
        assert openai.types.Model.model_validate(model).id == name
        assert anthropic.types.ModelInfo.model_validate(model).max_input_tokens == 4096
    assert (await ingress.get("/v1/models/gpt-5")).json()["error"]["code"] == "model_not_found"


async def test_the_openapi_document_has_the_version_and_only_routes_that_exist():
    ingress = Ingress()
    document = (await ingress.get("/openapi.json")).json()
    assert document["info"]["version"] == (await ingress.get("/version")).json()["version"]
    assert CHAT in document["paths"]
    for path in document["paths"]:
        assert (await ingress.get(path, "PUT")).status == 405, path


@pytest.mark.parametrize(
    ("origins", "allowed"),
    [
        ([], False),
        (["https://other.example"], False),
        (["https://App.example/"], True),
        (["*"], True),
    ],
)
async def test_a_browser_is_let_in_only_from_a_listed_origin(monkeypatch, origins, allowed):
    monkeypatch.setenv("KIMI_API_KEYS", "key")
    ingress, asked = Ingress(cors_origins=origins), "authorization,x-stainless-os"
    preflight = await ingress.get(
        CHAT,
        "OPTIONS",
        origin=ORIGIN,
        access_control_request_method="POST",
        access_control_request_headers=asked,
    )
    refused = await ingress.request(origin=ORIGIN)
    assert (preflight.status == 200) == allowed and refused.status == 401
    assert not allowed or preflight.headers["access-control-allow-headers"] == asked
    assert preflight.headers.get("access-control-allow-origin") in (
        (ORIGIN, "*") if allowed else [None]
    )
    assert refused.headers.get("access-control-allow-origin") in (
        (ORIGIN, "*") if allowed else [None]
    )


@pytest.mark.parametrize("origin", ["app.example", f"{ORIGIN}/chat", "https://*.example"])
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(ConfigError, match="is not an origin"):
        load_settings({"model": "kimi-k3", "cors_origins": [origin]})


def test_the_pages_of_several_nodes_become_one():
    def page(worker):
        return (
            "# HELP python_info Not ours.\n# TYPE python_info gauge\npython_info 1\n"
            "# HELP ray_kimi_a A.\n# TYPE ray_kimi_a histogram\n"
            f'ray_kimi_a_bucket{{WorkerId="{worker}",le="+Inf"}} 1\n'
            f'ray_kimi_a_count{{WorkerId="{worker}"}} 1\n'
            "# HELP ray_vllm_b B.\n# TYPE ray_vllm_b gauge\n"
            f'ray_vllm_b{{WorkerId="{worker}",key="# HELP \u2028"}} 2\n'
        )

    families = merge([page(1), page(2)])
    assert [(f.name, len(f.samples)) for f in families] == [("ray_kimi_a", 4), ("ray_vllm_b", 2)]


async def test_a_node_that_does_not_answer_is_counted_on_the_page(monkeypatch):
    monkeypatch.setattr("app.ingress.telemetry.cluster_metrics.auth_headers", dict)
    cluster = ClusterMetrics(lambda: [f"http://127.0.0.1:{free_port()}/metrics"])
    assert b"\nray_kimi_nodes_not_scraped 1.0\n" in await cluster.page(None)
