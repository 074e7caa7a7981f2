"""The Locust file, against a running server."""

import json
import subprocess

import pytest

from loadtest.agents.turn_log import TurnLog
from loadtest.harness.servers import BIN, free_port
from tests.e2e.client import KEYS
from tests.support import ROOT


def locust(server, folder, *options, key=KEYS[0]):
    command = [BIN / "locust", "-f", ROOT / "loadtest" / "locustfile.py", "--headless"]
    command += ["-u", "8", "-r", "8", "-t", "5s", "-H", server.url, "--api-key", key]
    command += ["--csv", folder / "run", "--json-file", folder / "final"]
    run = subprocess.run([*command, *options], capture_output=True, text=True)
    # Locust writes its CSV files once a second, so they miss the last turns.
    return run, {row["name"]: row for row in json.loads((folder / "final.json").read_text())}


@pytest.mark.parametrize("mode", ["stream", pytest.param("whole", marks=pytest.mark.soak)])
def test_it_reports_valid_calls(server, tmp_path, mode):
    port = str(free_port())
    several = ["--processes", "2", "--master-bind-host", "127.0.0.1", "--master-bind-port", port]
    options = {"stream": [], "whole": ["--no-stream", *several, "--master-port", port]}
    run, rows = locust(server, tmp_path, *options[mode])
    assert run.returncode == 0, run.stderr[-3000:]
    assert rows["turns"]["num_failures"] == 0
    for name in ("valid tool calls", "output tokens", "time to first complete call"):
        assert rows[name]["num_requests"] > 0
    assert (hits := rows["cache hit rate"])["total_response_time"] > 30 * hits["num_requests"]
    gaps = rows.get("gap between events", {"num_requests": 0})  # Locust leaves out an unused row
    assert (gaps["num_requests"] > 0) == (mode != "whole")


@pytest.mark.soak
def test_a_failure_is_named_and_thresholds_set_the_exit_status(server, tmp_path):
    run, _ = locust(server, tmp_path, "-t", "2s", "--min-calls-per-second", "1", key="wrong")
    assert run.returncode == 1
    assert "HTTP 401" in (tmp_path / "run_failures.csv").read_text()
    assert "--max-failure-ratio" in run.stderr and "--min-calls-per-second" in run.stderr


def test_a_trace_sets_each_turns_prompt_size_length_and_ending(server, tmp_path):
    turns = [[4_000 + 500 * n, 3_500 + 500 * n, 40 + n, 0.1, n % 2] for n in range(6)]
    (tmp_path / "traces").write_text(json.dumps({"shared": 2_000, "turns": turns}))
    options = ["--traces", tmp_path / "traces", "--turn-log", tmp_path / "log", "--speed", "20"]
    run, rows = locust(server, tmp_path, *options, "--plain", "-t", "8s", "--stop-timeout", "60")
    assert run.returncode == 0, run.stderr[-3000:]
    records = [record for record in TurnLog(tmp_path / "log").read() if record.output_tokens]
    assert {record.output_tokens for record in records} == set(range(40, 46))
    for record in records:
        assert record.prompt_tokens == pytest.approx(turns[record.output_tokens - 40][0], abs=8)
    calls = sum(record.output_tokens % 2 for record in records)
    assert rows["valid tool calls"]["num_requests"] == calls
    assert max(record.cached_tokens for record in records) > 3_900  # more than the tools
