"""Child processes, for work whose time and memory a caller decides, such as grammars and files.

On a thread it would compete for the GIL, and could not be stopped. Each call gets a new process,
forked in milliseconds from a server that has the imports, and killed if its request goes away.
"""

import asyncio
import contextlib
import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from multiprocessing import forkserver
from typing import Any, TypeVar

import pebble
import psutil

from app.util.shares import Shares

T = TypeVar("T")
MEMORY_BYTES = 1 << 30
_WALL_TIME_FACTOR = 10  # the limit is on CPU time, so that a busy node refuses no valid request
_CONTEXT = multiprocessing.get_context("forkserver")
_preloaded = {__name__}


class ChildFailed(Exception):
    """Its text completes a sentence about the work, as in `the grammar ...`."""

    def __init__(self, problem: str, by_its_input: bool = True) -> None:
        super().__init__(problem)
        self.by_its_input = by_its_input  # otherwise another attempt may succeed


def preload(*modules: str) -> None:
    """Names modules for the fork server to import, if it has not started yet."""
    _preloaded.update(modules)
    _CONTEXT.set_forkserver_preload(sorted(_preloaded))


def start_server(*modules: str) -> None:
    """Starts the fork server now, so that the first child does not wait for its imports."""
    preload(*modules)
    forkserver.ensure_running()


class Children:
    """One kind of work. An API key gets only a share of the processes, so it delays no other."""

    def __init__(self, per_key: int, in_all: int) -> None:
        self._shares = Shares(per_key, in_all)

    async def run(self, key: str, cpu_seconds: float, function: Callable[..., T], *args: Any) -> T:
        # Pebble's annotations call `context` `mp_context`, which its code ignores.
        options: dict[str, Any] = {
            "context": _CONTEXT,
            "timeout": _WALL_TIME_FACTOR * max(cpu_seconds, 6),
        }
        start = pebble.concurrent.process(**options)(_within_limits)
        async with self._shares.turn(key):
            starting = asyncio.create_task(asyncio.to_thread(start, cpu_seconds, function, *args))
            try:
                return await asyncio.wrap_future(await asyncio.shield(starting))
            except asyncio.CancelledError:
                starting.add_done_callback(lambda started: started.result().cancel())
                raise
            except MemoryError:
                raise ChildFailed(f"needs over {MEMORY_BYTES >> 20} MiB of memory") from None
            except TimeoutError:
                raise ChildFailed("was not done in time", by_its_input=False) from None
            except pebble.ProcessExpired as ending:
                raise _failure(ending.exitcode, cpu_seconds) from None


class Canary:
    """Tells whether children can still be started, by starting one now and then."""

    PERIOD_S = 10.0

    def __init__(self) -> None:
        self._children, self._began_at = Children(1, 1), -self.PERIOD_S
        self._trial: asyncio.Task[int] | None = None

    def overdue_s(self) -> float:
        """For how long the latest child has been awaited."""
        if self._trial is None or self._trial.done():
            if self._trial and time.monotonic() < self._began_at + self.PERIOD_S:
                return 0.0
            self._began_at = time.monotonic()
            self._trial = asyncio.create_task(self._until_one_runs())
        return time.monotonic() - self._began_at

    async def _until_one_runs(self) -> int:
        while True:
            with contextlib.suppress(ChildFailed, OSError, EOFError):
                return await self._children.run("", 5, os.getpid)
            await asyncio.sleep(1)


def _failure(status: int, cpu_seconds: float) -> ChildFailed:
    if status == -signal.SIGPROF:
        return ChildFailed(f"takes over {cpu_seconds:g} s of CPU time")
    if status in (-signal.SIGSEGV, -signal.SIGABRT):  # native code ran out of stack or memory
        return ChildFailed("is too large, or nested too deeply")
    return ChildFailed(f"was lost with its process, of status {status}", by_its_input=False)


def _within_limits(cpu_seconds: float, function: Callable[..., T], *args: Any) -> T:
    os.nice(5)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a library's warnings may quote the caller
    memory = psutil.Process().memory_info().data + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Pebble's handler would wait for native code
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
    return function(*args)
