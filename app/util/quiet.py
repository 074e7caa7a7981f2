"""Drops the warnings of Ray Serve and vLLM that follow from our design and need no action."""

import logging

# By logger, a part of each message's text.
_HARMLESS = {
    "ray.serve": (
        "caused by a slow __init__",  # repeated every 30 s while a model loads
        "Cannot deregister autoscaling state",  # for each deployment of a fixed size
        "Failed to get queue length from",  # within 0.1 s; Serve asks again
        "Cancelling request that has already been assigned",  # at each client's disconnect
    ),
    "vllm.utils.system_utils": ("We must use the `spawn`",),
    "vllm.config.scheduler": ("Using custom scheduler class",),
    "vllm.config.vllm": ("Enforce eager set", "Inductor compilation was disabled"),
    "vllm.renderers.base": ("Using None for EOS token id",),  # each request names its stop tokens
}


def quiet_warnings() -> None:
    for logger, fragments in _HARMLESS.items():
        drop_warnings(logger, *fragments)


def drop_warnings(logger: str, *fragments: str) -> None:
    def keep(record: logging.LogRecord) -> bool:
        is_error = record.levelno > logging.WARNING
        return is_error or not any(part in str(record.msg) for part in fragments)

    logging.getLogger(logger).addFilter(keep)
