"""`GET /metrics`: what Ray exports on each node's own port, as one Prometheus page."""

import asyncio
import logging
import time
import urllib.request
from collections.abc import Callable, Iterable
from http.client import HTTPException

import ray

from app.cluster.ray_compat import auth_headers

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
# Each series of these has its own worker's id as a label, so no two nodes have the same series.
PREFIXES = ("ray_kimi_", "ray_vllm_", "ray_serve_")
PAGE_LIFE_S = 1.0
NODE_TIMEOUT_S = 5.0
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
        self._scrape: asyncio.Task[bytes] | None = None
        self._scraped_at = 0.0

    async def page(self) -> bytes:
        """Callers share one scrape, so that polling this route cannot load the cluster."""
        stale = time.monotonic() - self._scraped_at > PAGE_LIFE_S
        if self._scrape is None or (self._scrape.done() and stale):
            self._scrape = asyncio.create_task(self._scrape_nodes())
        return await asyncio.shield(self._scrape)

    async def _scrape_nodes(self) -> bytes:
        try:
            urls = await asyncio.to_thread(self._urls)
            pages = await asyncio.gather(*(asyncio.to_thread(_fetch, url) for url in urls))
            missing = (
                "# HELP ray_kimi_nodes_not_scraped Nodes whose metrics this page lacks.\n"
                "# TYPE ray_kimi_nodes_not_scraped gauge\n"
                f"ray_kimi_nodes_not_scraped {pages.count('')}\n"
            )
            return await asyncio.to_thread(merge, [*pages, missing])
        finally:
            self._scraped_at = time.monotonic()


def merge(pages: Iterable[str]) -> bytes:
    """The format wants each metric's HELP and TYPE once, and all its samples after them."""
    families: dict[str, dict[str, str]] = {}
    for page in pages:
        family: dict[str, str] = {}
        for line in page.split("\n"):
            if line.startswith(("# HELP ", "# TYPE ")):
                _, kind, name, *_ = line.split(" ", 3)
                family = families.setdefault(name, {}) if name.startswith(PREFIXES) else {}
                family.setdefault(kind, line)
            elif line:
                family[line] = line
    return "".join(f"{line}\n" for lines in families.values() for line in lines.values()).encode()


def _fetch(url: str) -> str:
    """A node's page, or nothing if the node does not answer."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Ray's token stays here
    try:
        request = urllib.request.Request(url, headers=auth_headers())
        with opener.open(request, timeout=NODE_TIMEOUT_S) as response:
            return response.read().decode()
    except (OSError, HTTPException) as error:
        logger.warning("Could not read the metrics at %s: %s", url, error)
        return ""
