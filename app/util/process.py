"""Logging and garbage collection in a replica's process."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from logging.handlers import MemoryHandler

from app.util.quiet import quiet_warnings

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
    # By default Python collects after 700 new objects, which one batch of steps can exceed. But it
    # subtracts the objects freed, so under steady load a high threshold is hardly ever reached, and
    # one collection then pauses the streams to walk every open request.
    gc.set_threshold(2_000, 2, 200)
