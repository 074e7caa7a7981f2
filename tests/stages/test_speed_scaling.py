"""The Engine asks for another replica when its streams are slow."""

import pytest

from app.engine import stream_speeds
from app.engine.stream_speeds import WINDOW_S, StreamSpeeds
from app.scaling import PRESSURE, speed_pressure
from tests.stages.doubles import Cluster


@pytest.mark.parametrize(
    ("streams", "tokens_per_s", "replicas"), [(20, 60, 0.5), (20, 15, 2), (1, 15, 0.25)]
)
def test_slow_streams_need_more_replicas_unless_they_are_few(streams, tokens_per_s, replicas):
    speeds = StreamSpeeds()
    for start in range(0, int(WINDOW_S), 10):
        for _ in range(streams):
            speeds.add(10 * tokens_per_s + 1, start, start + 10)
            speeds.add(2, start, start + 10)  # too short to count
    speed, at_once = speeds.recent(WINDOW_S)
    assert speed_pressure(speed, 30, at_once) == replicas
    assert speeds.recent(2 * WINDOW_S) == (0, 0)


async def test_an_engine_reports_the_pressure_of_its_turns_speed(monkeypatch):
    monkeypatch.setattr("app.scaling.MIN_STREAMS", 1e-12)
    monkeypatch.setattr(stream_speeds, "WINDOW_S", 1e5)
    cluster = await Cluster.start(target_tokens_per_s=1e12)
    service = cluster.engines[0].service
    assert service.record_autoscaling_stats()[PRESSURE] < 1
    await cluster.send(cluster.answer(words=500)).task
    assert service.record_autoscaling_stats()[PRESSURE] > 10
