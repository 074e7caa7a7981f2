"""Each test starts with no keys and no collector in its environment. A test may be a coroutine."""

import json
import logging
import os

import pytest

from app.ingress.access.keys import FILE_VARIABLE, KEYS_VARIABLE
from app.ingress.telemetry import metrics
from app.util import tracing
from tests.unit.ingress.harness import Samples


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith((KEYS_VARIABLE, "OTEL_"))]:
        monkeypatch.delenv(name)
    tracing.start_exporter.cache_clear()
    yield
    tracing.start_exporter.cache_clear()


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    path = tmp_path / "keys.yaml"
    monkeypatch.setenv(FILE_VARIABLE, str(path))
    return path


@pytest.fixture(autouse=True)
def samples(monkeypatch):
    samples = Samples()
    for kind in ("Counter", "Gauge", "Histogram"):
        monkeypatch.setattr(metrics, kind, samples.metric)
    monkeypatch.setattr(metrics, "open_requests", lambda: samples.metric("kimi_open_requests"))
    return samples


@pytest.fixture
def log_lines(monkeypatch):
    """Each request's line in the log, parsed."""
    lines = []

    def info(message, *_, **__):
        if message.startswith("{"):
            assert message.isascii() and message.isprintable()
            lines.append(json.loads(message))

    monkeypatch.setattr(logging.getLogger("ray.serve"), "info", info)
    return lines
