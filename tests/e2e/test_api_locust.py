"""The Locust file, against a running server."""

import csv
import subprocess

import pytest

from loadtest.servers import BIN, free_port
from tests.e2e.client import KEYS
from tests.support import ROOT


def locust(server, folder, *options, key=KEYS[0]):
    command = [BIN / "locust", "-f", ROOT / "loadtest" / "locustfile.py", "--headless"]
    command += ["-u", "8", "-r", "8", "-t", "10s", "-H", server.url, "--api-key", key]
    run = subprocess.run(
        [*command, "--csv", folder / "run", *options], capture_output=True, text=True
    )
    with (folder / "run_stats.csv").open() as table:
        return run, {row["Name"]: row for row in csv.DictReader(table)}


@pytest.mark.parametrize("mode", ["stream", "whole", "processes"])
def test_it_reports_valid_calls(server, tmp_path, mode):
    port = str(free_port())
    several = ["--processes", "2", "--master-bind-host", "127.0.0.1", "--master-bind-port", port]
    options = {
        "stream": [],
        "whole": ["--no-stream"],
        "processes": [*several, "--master-port", port],
    }
    run, rows = locust(server, tmp_path, *options[mode])
    assert run.returncode == 0, run.stderr[-3000:]
    assert rows["turns"]["Failure Count"] == "0"
    for name in ("valid tool calls", "output tokens", "time to first complete call"):
        assert float(rows[name]["Requests/s"]) > 0
    assert float(rows["cache hit rate"]["Average Response Time"]) > 30
    assert (rows["gap between events"]["Request Count"] != "0") == (mode != "whole")


def test_a_failure_is_named_and_thresholds_set_the_exit_status(server, tmp_path):
    run, _ = locust(server, tmp_path, "-t", "2s", "--min-calls-per-second", "1", key="wrong")
    assert run.returncode == 1
    assert "HTTP 401" in (tmp_path / "run_failures.csv").read_text()
    assert "--max-failure-ratio" in run.stderr and "--min-calls-per-second" in run.stderr
