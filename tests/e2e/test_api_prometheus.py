"""The chart's dashboard and alerts, against a real Prometheus that scrapes a running server."""

import json
import re

import httpx
import yaml

from loadtest.chaos import victims
from loadtest.servers import Server, wait_for
from tests.e2e.client import TOOLS, disturbed, scripted
from tests.k8s.chart import of_kind, render
from tests.support import pipeline, program


def test_every_query_parses_and_names_only_metrics_that_exist(server):
    documents = render(values={"monitoring": {"enabled": True}})
    rules = of_kind(documents, "PrometheusRule")[0]["spec"]
    dashboard = json.loads(of_kind(documents, "ConfigMap")[0]["data"]["kimi.json"])
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    alerts = [rule["expr"] for rule in rules["groups"][0]["rules"]]

    ids = pipeline("k2.6").turn_ids("bash", '{"command": "ls"}', "Think. " * 400)
    body = scripted(ids, tools=TOOLS, stream=True)
    disturbed(server, [body], b"Think", victims(server, "Parser")[0].kill)  # for a failover

    with Server() as prometheus:
        job = {
            "job_name": "kimi",
            "scrape_interval": "2s",
            "authorization": {"credentials": server.token()},
            "static_configs": [
                {"targets": server.metrics_addresses(), "labels": {"release": "kimi"}}
            ],
        }
        folder = prometheus.folder
        (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
        config = {"scrape_configs": [job], "rule_files": ["rules.yaml"]}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        prometheus.spawn(
            program("prometheus"), f"--config.file={folder}/config.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{prometheus.port}",
        )  # fmt: skip
        wait_for(lambda: "ready to receive web requests" in prometheus.log(), 60, "Prometheus")

        def series(query):
            url = f"{prometheus.url}/api/v1/query"
            answer = httpx.get(url, params={"query": query}, trust_env=False).json()
            assert answer["status"] == "success", (query, answer)
            return answer["data"]["result"]

        for query in (*sorted(set(re.findall(r"ray_\w+", " ".join(panels + alerts)))), *panels):
            wait_for(lambda query=query: series(query), 90, query)
        assert series(alerts[0]) == [], "no stage is down"
        for query in alerts:
            series(query)
