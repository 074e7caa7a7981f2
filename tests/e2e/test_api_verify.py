"""`kimi-serve verify` against real Ray Serve and vLLM, on the replay worker."""

import json
import os
import subprocess

from loadtest.harness.servers import BIN
from tests.e2e.client import KEYS
from tests.unit.cli.test_verify import NEED_KIMI


def test_verify_passes_what_needs_no_model_and_skips_the_rest(server):
    command = [BIN / "kimi-serve", "verify", server.url, "--report=-", "--long-prompt-tokens=4096"]
    environment = os.environ | {"KIMI_API_KEY": KEYS[0]}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    not_passed = {c["name"]: c["verdict"] for c in report["checks"] if c["verdict"] != "pass"}
    assert not_passed == dict.fromkeys({*NEED_KIMI, "host-tier"}, "skip")
    assert len(report["tokens_per_s"]) == 4 * 3
    assert all(speed["measured"] > 0 for speed in report["tokens_per_s"])
    assert report["server_version"]["vllm"]
    assert KEYS[0] not in run.stdout + run.stderr
