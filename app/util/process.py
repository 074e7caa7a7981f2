"""Logging and garbage collection in a replica's process."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Iterator
from logging.handlers import MemoryHandler

from app.util.quiet import quiet_warnings

COLLECT_PERIOD_S = 0.2
PERIODS_PER_FULL_COLLECTION = 1_500

_logger = logging.getLogger("ray.serve")
_FILE_ONLY = {"log_to_stderr": False}


def log_request(request_id: str, message: str, *values: object) -> None:
    """Writes a line about one request to the replica's log file, and not to the terminal."""
    _logger.info(f"Request %s: {message}", request_id, *values, extra=_FILE_ONLY)


@contextlib.contextmanager
def keeping_the_log_file() -> Iterator[None]:
    """Importing vLLM closes every log handler. Serve's buffering handler then loses its file, and
    would keep each later line in memory."""
    targets = {h: h.target for h in _logger.handlers if isinstance(h, MemoryHandler)}
    try:
        yield
    finally:
        for handler, target in targets.items():
            handler.setTarget(target)


def prepare_replica() -> None:
    quiet_warnings()
    # By default Python collects after 700 new objects, which one batch of steps can exceed.
    gc.set_threshold(2_000, 2, 200)


def collect_garbage_in_short_pauses() -> None:
    """For a replica that carries streams. It goes on for as long as the event loop runs.

    Python counts new objects less those freed, so under steady load it hardly ever collects. One
    collection then walks every open request, and pauses the streams for 0.2 ms for each. On a
    timer, a collection walks only the requests that are new since the last one.
    """
    # The timer's collections also count toward Python's own full one.
    gc.set_threshold(*gc.get_threshold()[:2], PERIODS_PER_FULL_COLLECTION)
    _collect()


def _collect() -> None:
    asyncio.get_running_loop().call_later(COLLECT_PERIOD_S, _collect)
    since_full_collection = gc.get_count()[2]
    gc.collect(2 if since_full_collection >= PERIODS_PER_FULL_COLLECTION else 1)
