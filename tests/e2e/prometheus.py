"""A real Prometheus that scrapes a running server, for the chart's dashboard and alerts."""

import contextlib
import re

import httpx
import yaml

from loadtest.harness.servers import Server, wait_for
from tests.k8s.chart import monitoring, panel_queries
from tests.support import program

# Series that only one layout or fault makes. The tests of each check its queries.
FAILOVERS = "failovers"
SPLIT = "remote_prefills|transferred_tokens"
OFFLOAD_AND_DRAFTS = "offload|external_prefix|spec_decode"


def charted_queries():
    """Each panel's query, and each series that an alert names."""
    rules, dashboard = monitoring()
    alerts = " ".join(rule["expr"] for rule in rules["groups"][0]["rules"])
    return [*sorted(set(re.findall(r"ray_\w+", alerts))), *panel_queries(dashboard)]


@contextlib.contextmanager
def scraping(server):
    """Yields a function from a query to its series. It scrapes as the chart's PodMonitor does:
    with Ray's token, and adding the release's name."""
    job = {
        "job_name": "kimi",
        "scrape_interval": "3s",  # also the time limit of a scrape
        "authorization": {"credentials": server.token()},
        "static_configs": [{"targets": server.metrics_addresses(), "labels": {"release": "kimi"}}],
    }
    with Server() as prometheus:
        folder, url = prometheus.folder, f"{prometheus.url}/api/v1/query"
        (folder / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        prometheus.spawn(
            program("prometheus"), f"--config.file={folder}/config.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{prometheus.port}",
        )  # fmt: skip
        wait_for(lambda: "ready to receive web requests" in prometheus.log(), 60, "Prometheus")

        def series(query):
            answer = httpx.get(url, params={"query": query}, trust_env=False).json()
            assert answer["status"] == "success", (query, answer)
            return answer["data"]["result"]

        yield series


def assert_charted(server, pattern):
    queries = [query for query in charted_queries() if re.search(pattern, query)]
    assert queries
    with scraping(server) as series:
        for query in queries:
            wait_for(lambda query=query: series(query), 90, query)
