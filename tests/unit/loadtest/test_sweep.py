"""The sweep's figures, and Locust's retries against a mock server."""

import http.server
import json
import subprocess
import threading
from dataclasses import replace

import PIL.Image

from loadtest.agents.turn_log import TurnLog, TurnRecord, summarize
from loadtest.harness.servers import BIN
from loadtest.sweep.chart import draw_chart
from loadtest.sweep.layouts import (
    KIMI,
    OFFLOAD,
    TENSOR_ONLY,
    VLLM_LIGHT,
    VLLM_OVERLOADED,
)
from loadtest.sweep.report import Point, report
from tests.support import ROOT


def steady_turns(agents):
    """Each agent has a turn every 10 s for 100 s, with a first token after 1 s."""
    return [
        TurnRecord(f"a{agent}", n, 10 * n, 10 * n + 1, 10 * n + 5, 1_000, 950)
        for agent in range(agents)
        for n in range(10)
    ]


def test_rates_and_times_are_on_the_servers_clock():
    service = summarize(steady_turns(3), agents=3, start=20, end=80, speed=2)
    assert (service.turns, service.turns_per_minute, service.hit_rate) == (18, 9, 0.95)
    assert (service.first_token_p90_s, service.long_waits, service.served) == (2, 0, True)


def test_agents_that_never_get_a_token_count_although_the_percentile_hides_them():
    waiting = [TurnRecord(f"w{agent}", 0, sent=5) for agent in range(2)]
    service = summarize(steady_turns(8) + waiting, agents=10, start=20, end=100, speed=1)
    assert service.first_token_p90_s == 1
    assert (service.agents_left_out, service.still_waiting, service.long_wait_max_s) == (2, 2, 95)
    assert not service.served


def test_a_server_that_fails_turns_quickly_does_not_serve_them():
    failed = [TurnRecord("f", n, sent=n, ended=n + 0.1, fault="HTTP 500") for n in range(5)]
    service = summarize(steady_turns(8) + failed, agents=9, start=0, end=100, speed=1)
    assert (service.failed_turns, service.served) == (5, False)


def point(agents, turns_per_minute, p90=1.0, hit_rate=0.96, cpu=0.5):
    service = replace(
        summarize(steady_turns(1), agents=agents, start=0, end=100, speed=1),
        turns_per_minute=turns_per_minute,
        first_token_p90_s=p90,
        hit_rate=hit_rate,
    )
    return Point(service, 10, 100, 0.4, {"core": cpu}, worker_lag=0, faults=[])


RESULTS = {
    TENSOR_ONLY: [point(8, 16), point(10, 7, p90=40)],
    KIMI: [point(16, 36), point(48, 80), point(56, 70, p90=11), point(96, 60, p90=30, cpu=0.95)],
    OFFLOAD: [point(64, 90), point(80, 95, p90=12)],
    VLLM_LIGHT: [point(16, 36)],
    VLLM_OVERLOADED: [point(96, 6, p90=700, hit_rate=0)],
}


def test_the_gap_is_a_percentile_of_tokens_and_not_of_events():
    turn = TurnRecord("a", 0, 0, 1, 5, output_tokens=200, gaps=[0.1, 3, 0.2, 2, 1])
    assert summarize([turn], agents=1, start=0, end=9, speed=2).token_gap_p99_s == 2


def test_the_report_says_what_is_modelled_and_which_point_is_cpu_bound(capsys, tmp_path):
    report(RESULTS)
    printed = capsys.readouterr().out
    assert "not measured on GPUs" in printed
    [flagged] = [line for line in printed.splitlines() if "CPU-BOUND" in line]
    assert flagged.startswith("| kimi.yaml | 96 |")
    draw_chart(RESULTS, tmp_path / "agents.png")
    assert PIL.Image.open(tmp_path / "agents.png").format == "PNG"


def test_locust_retries_when_overloaded_and_counts_the_wait(tmp_path):
    answer = {"choices": [{"delta": {"content": "Done."}, "finish_reason": "stop"}]}
    replies = [(429, {}), (200, {"error": {"code": "overloaded"}})]
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            status, event = replies.pop(0) if replies else (200, answer)
            data = f": keep-alive\n\ndata: {json.dumps(event)}\n\n".encode()
            self.send_response(status)
            self.send_header("Retry-After", "4")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [BIN / "locust", "-f", ROOT / "loadtest" / "locustfile.py", "--headless", "-t3"]
        command += [f"-Hhttp://127.0.0.1:{server.server_port}", "--traces=built-in", "--speed=10"]
        run = subprocess.run([*command, f"--turn-log={tmp_path}/log"], capture_output=True)
        server.shutdown()
    assert run.returncode == 0, run.stderr[-3000:]
    first = TurnLog(tmp_path / "log").read()[0]
    assert bodies[0] == bodies[1] == bodies[2]
    assert (first.retries, first.fault) == (2, "")
    assert first.first_token - first.sent >= (4 + 1) / 10
