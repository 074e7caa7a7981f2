"""An Engine takes the cache tiers that its node can give, and starts without the others."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from app.config.settings import load_settings
from app.doctor import tiers
from app.protocol.errors import ConfigError
from app.sizing.hardware import GIB
from tests.unit.doctor.test_preflight import GOOD_NODE, gpus

ENGINE = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8}


@pytest.fixture
def fitted(monkeypatch):
    def fit(memory, shared, free, engine=ENGINE, **args):
        sizes = {"memory_bytes": memory * GIB, "free_shared_memory_bytes": free * GIB}
        node = replace(GOOD_NODE, **gpus(gib=140), **sizes)
        monkeypatch.setattr(tiers, "inspect_node", lambda: node)
        monkeypatch.setattr(tiers, "wait_for_shared_memory", lambda needed: None)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=shared * GIB))
        args = {"model": "moonshotai/Kimi-K2.6", "host_cache": True, "engine": engine} | args
        tiers.fit_tiers(settings := load_settings(args))
        return settings

    return fit


@pytest.mark.parametrize(
    ("memory", "shared", "free", "tier"),
    [
        (2_000, 1_000, 1_000, 936),
        (1_500, 1_500, 1_500, 800),
        (2_000, 1_000, 700, 636),
        (2_000, 64, 64, None),
        (1_000, 1_000, 1_000, None),
    ],
)
def test_the_host_tier_is_what_the_node_can_spare(fitted, caplog, memory, shared, free, tier):
    tiers.logger.addHandler(caplog.handler)
    assert fitted(memory, shared, free).engine.get("kv_offloading_size") == tier
    tiers.logger.removeHandler(caplog.handler)
    assert ("host tier: none" in caplog.text) == (tier is None)


def test_a_size_that_the_config_gives_is_kept(fitted):
    engine = ENGINE | {"kv_offloading_size": 5}
    assert fitted(2_000, 1_000, 1_000, engine).engine == engine


def test_the_disk_tier_needs_a_host_tier_and_a_folder_that_works(fitted, tmp_path):
    disk = {"folder": str(tmp_path), "gib": 1}
    assert fitted(2_000, 1_000, 1_000, disk_cache=disk).disk_cache
    assert not fitted(2_000, 64, 64, disk_cache=disk).disk_cache
    (tmp_path / "file").touch()
    broken = disk | {"folder": str(tmp_path / "file")}
    assert not fitted(2_000, 1_000, 1_000, disk_cache=broken).disk_cache
    with pytest.raises(ConfigError, match="reached through host memory"):
        fitted(2_000, 1_000, 1_000, disk_cache=disk, host_cache=False)
