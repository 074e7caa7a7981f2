"""A small process, outside the cluster, that ties the command and its cluster to each other.

If the cluster dies, Ray leaves the command running with nothing behind it. If the command or the
raylet is killed, Ray can leave HAProxy and vLLM's processes holding the port and the GPUs.
This module must not import Ray.
"""

import contextlib
import os
import subprocess
import sys
import time

import psutil

POLL_S = 2.0
EXIT_S = 10  # how long the command gets to exit by itself, and again after SIGTERM


class Guard:
    def __init__(self, command_pid: int, raylet_pid: int) -> None:
        self._command, self._raylet = psutil.Process(command_pid), psutil.Process(raylet_pid)
        gcs = [child for child in self._command.children() if child.name() == "gcs_server"]
        self._cluster = [self._raylet, *gcs]

    def start(self) -> None:
        pids = str(self._command.pid), str(self._raylet.pid)
        command = [sys.executable, "-m", __name__, *pids]
        subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True, check=True)

    def cluster_is_alive(self) -> bool:
        return all(map(_is_alive, self._cluster))

    def watch(self) -> None:
        # An orphan no longer shows whose it was, so they are noted while all is well.
        descendants: set[psutil.Process] = set()
        while _is_alive(self._command) and self.cluster_is_alive():
            with contextlib.suppress(psutil.Error):
                descendants.update(self._command.children(recursive=True))
            time.sleep(POLL_S)
            descendants = set(filter(psutil.Process.is_running, descendants))
        with contextlib.suppress(psutil.Error):
            self._end_command()
        for process in descendants - {psutil.Process()}:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _end_command(self) -> None:
        if not self._command_exits():  # in an orderly stop, the cluster ends just before it does
            with contextlib.suppress(OSError):
                print("kimi-serve: the Ray cluster has died.", file=sys.stderr, flush=True)
            self._command.terminate()
            if not self._command_exits():
                self._command.kill()

    def _command_exits(self) -> bool:
        deadline = time.monotonic() + EXIT_S
        while _is_alive(self._command) and time.monotonic() < deadline:
            time.sleep(0.1)
        return not _is_alive(self._command)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    guard = Guard(*map(int, sys.argv[1:]))
    if not os.fork():  # Ray kills the children of a worker that exits
        guard.watch()
