"""What each replica does to its own process."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from logging.handlers import MemoryHandler

_logger = logging.getLogger("ray.serve")
_FILE_ONLY = {"log_to_stderr": False}


def log_request(request_id: str, message: str, *values: object) -> None:
    """One line a request, in the replica's log file."""
    _logger.info(f"Request %s: {message}", request_id, *values, extra=_FILE_ONLY)


@contextlib.contextmanager
def keeping_the_log_file() -> Iterator[None]:
    """vLLM's set-up of logging closes every handler. Serve's would then hoard its lines."""
    targets = {h: h.target for h in _logger.handlers if isinstance(h, MemoryHandler)}
    try:
        yield
    finally:
        for handler, target in targets.items():
            handler.setTarget(target)


def collect_garbage_less_often() -> None:
    """Python's default is every 700 objects, which a single batch of steps can exceed."""
    gc.set_threshold(10_000)
