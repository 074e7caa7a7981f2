"""The alert rules, fired by promtool, and the metric names that they and the dashboard use."""

import importlib.util
import re
import subprocess
from pathlib import Path

import yaml

from app.ingress.telemetry import metrics as ingress_metrics
from tests.k8s.chart import monitoring, panel_queries
from tests.support import ROOT, program

# Two hours of a busy, healthy server, one sample per minute, in promtool's notation.
HEALTHY = {
    'kimi_open_requests{stage="Ingress"}': "5x120",
    'kimi_open_requests{stage="Parser"}': "5x120",
    'kimi_open_requests{stage="Engine"}': "5x120",
    'kimi_requests_total{outcome="ok"}': "0+1000x120",
    'kimi_requests_total{outcome="failed"}': "0+1x120",
    'kimi_requests_total{outcome="over_quota"}': "0+100x120",
    'kimi_failovers_total{stage="Parser"}': "1x120",
    'kimi_tool_calls_total{outcome="clean"}': "0+1000x120",
    'kimi_tool_calls_total{outcome="invalid"}': "0+1x120",
    'kimi_faulty_turns_total{fault="empty"}': "0+1x120",
    'kimi_first_token_seconds_bucket{stage="total",le="30"}': "0+990x120",
    'kimi_first_token_seconds_bucket{stage="total",le="60"}': "0+1000x120",
    'kimi_first_token_seconds_bucket{stage="total",le="+Inf"}': "0+1000x120",
    'kimi_tokens_total{kind="prompt"}': "0+1000x120",
    'kimi_tokens_total{kind="cached"}': "0+960x120",
    'kimi_conversations{state="live"}': "50x120",
    'kimi_conversations{state="waiting"}': "0x110 3x10",
    "kimi_conversation_cache_usage{}": "0.85x120",
    "kimi_keys_file_broken{}": "0x120",
    'kimi_stream_tokens_per_second_bucket{le="15"}': "0+10x120",
    'kimi_stream_tokens_per_second_bucket{le="50"}': "0+100x120",
    'kimi_stream_tokens_per_second_bucket{le="+Inf"}': "0+100x120",
    "vllm_kv_cache_usage_perc{}": "0.5x120",
    "vllm_external_prefix_cache_queries_total{}": "0+100x120",
    "vllm_external_prefix_cache_hits_total{}": "0+60x120",
    "vllm_spec_decode_num_draft_tokens_total{}": "0+300x120",
    "vllm_spec_decode_num_accepted_tokens_total{}": "0+150x120",
}
ABSENT = "_x120"
SPLIT = {
    'kimi_open_requests{stage="Prefill"}': "1x120",
    'kimi_remote_prefills_total{result="transferred"}': "0+100x120",
    'kimi_remote_prefills_total{result="full"}': "0+1x120",
}
# What differs from HEALTHY, and the one alert that must then fire.
CASES = [
    (None, {}),
    (None, {name: ABSENT for name in HEALTHY if re.search("external|spec_decode", name)}),
    (
        None,
        {'kimi_tokens_total{kind="cached"}': "0x120", "kimi_conversation_cache_usage{}": "0x120"},
    ),
    ("KimiStageDown", {'kimi_open_requests{stage="Engine"}': "5x90"}),
    (None, SPLIT | {"vllm_external_prefix_cache_hits_total{}": "5x120"}),
    ("KimiStageDown", SPLIT | {'kimi_open_requests{stage="Engine"}': "5x90"}),
    ("KimiPrefillFallbacks", SPLIT | {'kimi_remote_prefills_total{result="lost"}': "0+9x120"}),
    ("KimiPrefillFallbacks", {'kimi_remote_prefills_total{result="transfer_failed"}': "0+1x120"}),
    ("KimiStageDown", dict.fromkeys(HEALTHY, ABSENT)),
    ("KimiRequestsLost", {'kimi_requests_total{outcome="unavailable"}': "0+50x120"}),
    ("KimiOverloaded", {'kimi_requests_total{outcome="overloaded"}': "0+1x120"}),
    ("KimiReplicasDying", {'kimi_failovers_total{stage="Parser"}': "1x115 2x5"}),
    ("KimiReplicasDying", {'kimi_failovers_total{stage="Engine"}': "_x115 1x5"}),
    ("KimiInvalidToolCalls", {'kimi_tool_calls_total{outcome="invalid"}': "0+50x120"}),
    ("KimiFaultyTurns", {'kimi_faulty_turns_total{fault="repetition"}': "0+50x120"}),
    ("KimiSlowFirstToken", {'kimi_first_token_seconds_bucket{stage="total",le="30"}': "0+900x120"}),
    ("KimiCacheFull", {"vllm_kv_cache_usage_perc{}": "0.99x120"}),
    ("KimiConversationsWaiting", {'kimi_conversations{state="waiting"}': "0x90 3x30"}),
    ("KimiCacheThrashing", {'kimi_tokens_total{kind="cached"}': "0+50x120"}),
    ("KimiOffloadNotRestoring", {"vllm_external_prefix_cache_hits_total{}": ABSENT}),
    ("KimiDraftsRejected", {"vllm_spec_decode_num_accepted_tokens_total{}": "0+10x120"}),
    ("KimiDraftsRejected", {"vllm_spec_decode_num_accepted_tokens_total{}": ABSENT}),
    ("KimiSlowStreams", {'kimi_stream_tokens_per_second_bucket{le="15"}': "0+70x120"}),
    ("KimiKeysFileBroken", {"kimi_keys_file_broken{}": "0x115 1x5"}),
]


def promtool_test(alert, changes):
    series = [
        {"series": "ray_" + name.replace("{", '{release="kimi",'), "values": values}
        for name, values in (HEALTHY | changes).items()
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "120m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    return {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}


def test_each_alert_fires_for_its_fault_and_no_other(tmp_path):
    rules, _ = monitoring()
    alerts = {rule["alert"] for rule in rules["groups"][0]["rules"]}
    assert alerts == {alert for alert, _ in CASES if alert}
    tests = {"rule_files": ["rules.yaml"], "tests": [promtool_test(*case) for case in CASES]}
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    command = [program("promtool"), "test", "rules", "tests.yaml"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_runbook_explains_each_alert():
    runbook = (ROOT / "docs" / "operations.md").read_text()
    alerts = [rule["alert"] for rule in monitoring()[0]["groups"][0]["rules"]]
    assert [alert for alert in alerts if f"`{alert}`" not in runbook] == []


def test_every_metric_in_a_query_is_defined():
    """A running server has no series for a feature that is off, so this reads the definitions."""
    vllm = Path(importlib.util.find_spec("vllm").origin).parent
    files = [
        *(ROOT / "app").rglob("*.py"),
        vllm / "v1/metrics/loggers.py",
        vllm / "v1/spec_decode/metrics.py",
        vllm / "distributed/kv_transfer/kv_connector/v1/offloading/metrics.py",
    ]
    source = "".join(file.read_text() for file in files)
    defined = {name.replace(":", "_") for name in re.findall(r'"((?:kimi_|vllm:)\w+)"', source)}
    defined |= {f"kimi_{name}" for name in ingress_metrics._COUNTERS}
    rules, dashboard = monitoring()
    queries = panel_queries(dashboard) + [rule["expr"] for rule in rules["groups"][0]["rules"]]
    used = re.findall(r"ray_((?:kimi|vllm)_\w+?)(?:_total|_bucket)?\{", " ".join(queries))
    assert len(used) > len(queries)
    assert set(used) - defined == set()
