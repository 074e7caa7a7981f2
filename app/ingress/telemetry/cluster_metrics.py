"""`GET /metrics`: what Ray exports on each node's own port, as one Prometheus page."""

import asyncio
import copy
import logging
import ssl
import time
from collections.abc import Callable, Iterable

import httpx
import ray
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from app.cluster.ray_compat import auth_headers
from app.ingress.telemetry.metrics import label

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
# Each series of these has its own worker's id as a label, so no two nodes have the same series.
PREFIXES = ("ray_kimi_", "ray_vllm_", "ray_serve_")
PAGE_LIFE_S = 1.0
NODE_TIMEOUT_S = 5.0
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the default would load certificates each time
logger = logging.getLogger("ray.serve")


def node_urls() -> list[str]:
    urls = []
    for node in ray.nodes():
        if node["Alive"]:
            host = node["NodeManagerAddress"]
            host = f"[{host}]" if ":" in host else host
            urls.append(f"http://{host}:{node['MetricsExportPort']}/metrics")
    return urls


class ClusterMetrics:
    def __init__(self, urls: Callable[[], list[str]] = node_urls) -> None:
        self._urls = urls
        self._scrape: asyncio.Task[list[Metric]] | None = None
        self._scraped_at = 0.0

    async def page(self, key: str | None) -> bytes:
        """Given a key's name, it leaves out the other keys' series. Callers share one scrape, so
        that polling this route cannot load the cluster."""
        stale = time.monotonic() - self._scraped_at > PAGE_LIFE_S
        if self._scrape is None or (self._scrape.done() and stale):
            self._scrape = asyncio.create_task(self._scrape_nodes())
        families = await asyncio.shield(self._scrape)
        return await asyncio.to_thread(generate_latest, _Families(families, key and label(key)))

    async def _scrape_nodes(self) -> list[Metric]:
        try:
            urls = await asyncio.to_thread(self._urls)
            # Without `trust_env`, no proxy gets to see Ray's token.
            async with httpx.AsyncClient(
                headers=auth_headers(), trust_env=False, verify=_NO_TLS
            ) as http:
                pages = await asyncio.gather(*(_fetch(http, url) for url in urls))
            missing = (
                "# HELP ray_kimi_nodes_not_scraped Nodes whose metrics this page lacks.\n"
                "# TYPE ray_kimi_nodes_not_scraped gauge\n"
                f"ray_kimi_nodes_not_scraped {pages.count('')}\n"
            )
            return await asyncio.to_thread(merge, [*pages, missing])
        finally:
            self._scraped_at = time.monotonic()


def merge(pages: Iterable[str]) -> list[Metric]:
    """The format wants each metric's HELP and TYPE once, and all its samples after them."""
    families: dict[tuple[str, str], Metric] = {}
    for page in pages:
        for family in text_string_to_metric_families(page):
            if not family.name.startswith(PREFIXES):
                continue
            if (first := families.setdefault((family.name, family.type), family)) is not family:
                first.samples += family.samples
    return list(families.values())


class _Families(Collector):
    def __init__(self, families: list[Metric], key: str | None) -> None:
        self._families, self._key = families, key

    def collect(self) -> Iterable[Metric]:
        key = self._key
        for family in map(copy.copy, self._families):
            family.samples = [s for s in family.samples if key in (None, s.labels.get("key", key))]
            yield family


async def _fetch(http: httpx.AsyncClient, url: str) -> str:
    """A node's page, or nothing if the node does not answer."""
    try:
        return (await http.get(url, timeout=NODE_TIMEOUT_S)).raise_for_status().text
    except httpx.HTTPError as error:
        logger.warning("Could not read the metrics at %s: %r", url, error)
        return ""
