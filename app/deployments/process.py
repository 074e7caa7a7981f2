"""What each replica does to its own process."""

import gc
import logging

_logger = logging.getLogger("ray.serve")
_FILE_ONLY = {"log_to_stderr": False}


def log_request(request_id: str, message: str, *values: object) -> None:
    """One line a request, in the replica's log file."""
    _logger.info(f"Request %s: {message}", request_id, *values, extra=_FILE_ONLY)


def collect_garbage_less_often() -> None:
    """Python's default is every 700 objects, which a single batch of steps can exceed."""
    gc.set_threshold(10_000)
