"""The chart's dashboard and alerts, against a real Prometheus that scrapes a running server."""

import re

import httpx
import yaml

from loadtest.harness.servers import Server, wait_for
from tests.e2e.client import TOOLS, post, scripted
from tests.k8s.chart import monitoring, panel_queries
from tests.support import pipeline, program

# Ordinary requests make none of these series. tests/k8s/test_monitoring.py checks their names.
RARE = re.compile(
    "offload|external_prefix|spec_decode|failovers|faulty_turns|adaptations|over_quota"
    "|remote_prefills|transferred_tokens"
)


def start_prometheus(prometheus, server):
    """Scrapes as the chart's PodMonitor does: with Ray's token, and adding the release's name."""
    job = {
        "job_name": "kimi",
        "scrape_interval": "5s",  # also the time limit of a scrape, which can take seconds
        "authorization": {"credentials": server.token()},
        "static_configs": [{"targets": server.metrics_addresses(), "labels": {"release": "kimi"}}],
    }
    folder = prometheus.folder
    (folder / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    prometheus.spawn(
        program("prometheus"), f"--config.file={folder}/config.yaml",
        f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{prometheus.port}",
    )  # fmt: skip
    wait_for(lambda: "ready to receive web requests" in prometheus.log(), 60, "Prometheus")


def test_the_dashboard_has_data_and_no_stage_counts_as_down(server):
    rules, dashboard = monitoring()
    alerts = {rule["alert"]: rule["expr"] for rule in rules["groups"][0]["rules"]}
    ids = pipeline("k2.6").turn_ids("bash", '{"command": "ls"}', "Think. " * 20)
    for _ in range(2):  # the second finds its prompt cached
        assert post(server, scripted(ids, tools=TOOLS)).status_code == 200

    with Server() as prometheus:
        start_prometheus(prometheus, server)

        def series(query):
            url = f"{prometheus.url}/api/v1/query"
            answer = httpx.get(url, params={"query": query}, trust_env=False).json()
            assert answer["status"] == "success", (query, answer)
            return answer["data"]["result"]

        def wait_for_data(query):
            try:
                wait_for(lambda: series(query), 90, query)
            except TimeoutError as error:
                targets = httpx.get(f"{prometheus.url}/api/v1/targets", trust_env=False).json()
                error.add_note(str([t["lastError"] for t in targets["data"]["activeTargets"]]))
                raise

        in_alerts = sorted(set(re.findall(r"ray_\w+", " ".join(alerts.values()))))
        for query in (*in_alerts, *panel_queries(dashboard)):
            if RARE.search(query):
                series(query)
            else:
                wait_for_data(query)
        wait_for(lambda: not series(alerts["KimiStageDown"]), 60, "each stage's gauge")
