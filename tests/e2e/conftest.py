"""Real Ray Serve and real vLLM. One server runs at a time."""

import contextlib
import signal

import pytest

from loadtest.harness.servers import KIMI_RUN, SERVE_RUN, Product, free_port, shipped_config
from tests.e2e.client import KEYS
from tests.e2e.collector import Collector
from tests.support import tokenizer_for


def quick_variables():
    """They shorten Ray's waits."""
    return {
        # A gauge is dropped after two of these, and some are set only every 5 s.
        "RAY_metrics_report_interval_ms": "3000",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "5",
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
    }


class Launcher:
    def __init__(self):
        self._name, self._running = None, contextlib.ExitStack()

    def fresh(self, environment=None):
        """A server that has not started yet. The one before it is ended."""
        self.close()
        product = Product(quick_variables() | (environment or {}))
        self._product = self._running.enter_context(product)
        return self._product

    def shared(self, name, config, environment=None, command=SERVE_RUN):
        """A running server, kept for as long as tests ask for the same one."""
        if name != self._name:
            self.fresh(environment).start(config, command=command)
            self._name = name
        return self._product

    def forget(self):
        """Keeps later tests off the running server, which a test has changed."""
        self._name = None

    def close(self):
        self.forget()
        self._running.close()


@pytest.fixture(scope="session")
def launcher():
    # A shell's background job ignores SIGINT. The servers would inherit that, and ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.closing(Launcher()) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="session")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text("- {name: placeholder, key: placeholder-key}\n")
    return path


@pytest.fixture
def server(launcher, collector, keys_file):
    """`configs/replay.yaml`, with keys, a quicker step and shorter timeouts. It traces only the
    requests that bring a sampled `traceparent`."""
    config = shipped_config(
        "replay",
        tokenizer=tokenizer_for("k2.6"),
        replay_step_ms=4,
        slow_client_timeout_s=5,
        upload_timeout_s=2,
        cors_origins=["https://app.example"],
    )
    environment = {
        "KIMI_API_KEYS": ",".join(KEYS),
        "KIMI_API_KEYS_FILE": str(keys_file),
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url,
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    return launcher.shared("replay", config, environment)


@pytest.fixture
def k3(launcher):
    """`configs/replay.yaml`, serving K3 with `strict_api`, no grammar under `auto`, a
    small batch and a KV cache of 32,768 tokens."""
    engine = {
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,
        "max_model_len": 30_000,
        "num_gpu_blocks_override": 512,
    }
    config = shipped_config(
        "replay",
        family="k3",
        tokenizer=tokenizer_for("k3"),
        strict_api=True,
        enforce_schemas=False,
        replay_step_ms=10,
        max_waiting_requests=2,
        admission_wait_s=3,
        engine=engine,
    )
    del config["controller_options"]
    return launcher.shared("k3", config, {"HF_HUB_OFFLINE": "1"}, KIMI_RUN)


@pytest.fixture
def split(launcher):
    """`configs/replay-split.yaml`, with drafts and a short lease."""
    transfer = {"kv_connector_extra_config": {"kv_lease_duration": 12}}
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    config = shipped_config(
        "replay-split",
        tokenizer=tokenizer_for("k2.6"),
        stall_timeout_s=120,
        engine={"kv_transfer_config": transfer, "speculative_config": drafts},
    )
    return launcher.shared("split", config)


@pytest.fixture
def gang(launcher):
    config = shipped_config("replay-gang", tokenizer=tokenizer_for("k2.6"))
    return launcher.shared("gang", config, command=KIMI_RUN)
