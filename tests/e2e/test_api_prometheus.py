"""The chart's dashboard and alerts, against a real Prometheus that scrapes a running server."""

import re

from loadtest.harness.servers import wait_for
from tests.e2e.client import TOOLS, post, scripted
from tests.e2e.prometheus import FAILOVERS, OFFLOAD_AND_DRAFTS, SPLIT, charted_queries, scraping
from tests.k8s.chart import monitoring
from tests.support import HELLO, pipeline


def test_the_dashboard_has_data_and_no_stage_counts_as_down(server, keys_file):
    kimi = pipeline("k2.6")
    ids = kimi.turn_ids("bash", '{"command": "ls"}', "Think. " * 20)
    for _ in range(2):  # the second finds its prompt cached
        assert post(server, scripted(ids, tools=TOOLS)).status_code == 200
    looping = {"repetition_detection": {"max_pattern_size": 1, "min_count": 5}}
    assert post(server, scripted(kimi.ids(" on") * 50, **looping)).status_code == 200
    adapted = {"input": "Hello", "max_output_tokens": 1, "tools": [{"type": "web_search"}]}
    adapted["tools"].append({"type": "function", "name": "f"})
    assert post(server, adapted, "/v1/responses").status_code == 200
    keys_file.write_text("- {name: poor, key: poor-key, tokens_per_minute: 1}")
    request = {"messages": HELLO, "max_tokens": 5}
    wait_for(lambda: post(server, request, key="poor-key").status_code == 429, 30, "the quota")

    alerts = {rule["alert"]: rule["expr"] for rule in monitoring()[0]["groups"][0]["rules"]}
    with scraping(server) as series:

        def has_data(query):
            """Ray drops the gauges of an idle Engine."""
            post(server, request).raise_for_status()
            return series(query)

        for query in charted_queries():
            if not re.search(f"{FAILOVERS}|{SPLIT}|{OFFLOAD_AND_DRAFTS}", query):
                wait_for(lambda query=query: has_data(query), 90, query)
        wait_for(lambda: not series(alerts["KimiStageDown"]), 60, "each stage's gauge")
