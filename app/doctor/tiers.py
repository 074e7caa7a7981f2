"""Fits `args.host_cache` and `args.disk_cache` to this node. An Engine starts without a tier that
the node cannot give it, and says so."""

import logging
import os
import shutil
from collections.abc import Iterator

from app.config.engine import EngineSettings
from app.doctor.disk import private_folder, read_bytes_per_s
from app.doctor.node import Node, NoDriver, inspect_node
from app.doctor.preflight import SKIP_VARIABLE, Finding, Verdict, wait_for_shared_memory
from app.sizing.capacity import HOST_MEMORY_GIB, SHARED_MEMORY_GIB
from app.sizing.hardware import GIB, MODELS, Layout, offload_bytes
from app.sizing.host_tier import host_tier_gib, planned_layout

MIN_DISK_BYTES_PER_S = 0.85e9  # below it, a restore is slower than a prefill on 8 H200

logger = logging.getLogger("ray.serve")


def fit_tiers(settings: EngineSettings) -> None:
    """Changes the settings to what this Engine will have."""
    findings = []
    if settings.sizes_host_tier and settings.modelled_gpu:
        settings.engine = dict(planned_layout(settings, settings.modelled_gpu).engine)
    elif settings.sizes_host_tier and settings.needs_gpus and os.environ.get(SKIP_VARIABLE) != "1":
        total = shutil.disk_usage("/dev/shm").total
        if gib := _tier_gib(settings, inspect_node(), total):
            wait_for_shared_memory(gib * GIB)  # the last Engine's tier may not be free yet
        gib, finding = _host_tier(settings, inspect_node(), total)
        findings.append(finding)
        if gib:
            settings.engine = settings.engine | {"kv_offloading_size": gib}
    if settings.disk_cache:
        is_usable, finding = _disk_tier(settings, has_host_tier=offload_bytes(settings.engine) > 0)
        findings.append(finding)
        settings.disk_cache = settings.disk_cache if is_usable else None
    for subject, verdict, text in findings:
        logger.log(logging.INFO if verdict is Verdict.OK else logging.WARNING, f"{subject}: {text}")


def examine_tiers(settings: EngineSettings, node: Node) -> Iterator[Finding]:
    """What `fit_tiers` would do."""
    gib = offload_bytes(settings.engine) / GIB
    if settings.sizes_host_tier:
        gib, finding = _host_tier(settings, node, node.free_shared_memory_bytes)
        yield finding
    if settings.disk_cache:
        yield _disk_tier(settings, has_host_tier=gib > 0)[1]


def _tier_gib(settings: EngineSettings, node: Node, shared_bytes: int) -> int:
    if isinstance(node.driver, NoDriver) or not node.driver.gpus or settings.family not in MODELS:
        return 0
    layout, gpus = Layout.of(settings.family, settings.model, settings.engine), node.driver.gpus
    sizes = node.memory_bytes / GIB, shared_bytes / GIB
    return host_tier_gib(layout, gpus[0].memory_bytes / GIB, len(gpus), *sizes)


def _host_tier(settings: EngineSettings, node: Node, shared_bytes: int) -> tuple[int, Finding]:
    gib = _tier_gib(settings, node, shared_bytes)
    if gib * GIB > node.free_shared_memory_bytes - SHARED_MEMORY_GIB * GIB / 2:  # others use it
        gib = _tier_gib(settings, node, node.free_shared_memory_bytes)
    if gib:
        return gib, Finding("host tier", Verdict.OK, f"{gib} GiB of KV cache in /dev/shm.")
    return 0, Finding(
        "host tier",
        Verdict.WARN,
        f"none, so fewer agents fit. The node has {node.memory_bytes / GIB:.0f} GiB of memory, "
        f"of which the Engine keeps {HOST_MEMORY_GIB}, and "
        f"{node.free_shared_memory_bytes / GIB:.0f} GiB free in /dev/shm. Both must leave half as "
        "much again as the GPUs' cache: about 600 GiB for 8 H200.",
    )


def _disk_tier(settings: EngineSettings, has_host_tier: bool) -> tuple[bool, Finding]:
    disk = settings.disk_cache
    assert disk
    if not has_host_tier:
        return False, Finding("disk tier", Verdict.WARN, "none, since it needs the host tier.")
    try:
        folder = private_folder(disk.folder)
        size = shutil.disk_usage(folder).total
        speed = read_bytes_per_s(folder)
    except OSError as error:
        return False, Finding(
            "disk tier", Verdict.WARN, f"none, since {disk.folder} fails: {error}"
        )
    text = f"{folder} reads at {speed / 1e9:.1f} GB/s, and its disk holds {size / GIB:.0f} GiB."
    problems = " A prefill may be quicker than a restore." * (speed < MIN_DISK_BYTES_PER_S)
    problems += " Lower disk_cache.gib, or the tier will fill it." * (size < disk.gib * GIB)
    return True, Finding("disk tier", Verdict.WARN if problems else Verdict.OK, text + problems)
