"""Where a third-party program runs: a clean environment, a scratch home, and only loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.e2e.agents import bridge
from tests.support import ROOT, missing

HERE = Path(__file__).parent
PACKAGES = ROOT / ".tools" / "npm" / "node_modules"
PORT = 8000  # where `kimi-serve connect` looks by default
URL = f"http://127.0.0.1:{PORT}"
_PROGRAMS = {
    "node": "node/bin/node",
    "claude": "npm/node_modules/@anthropic-ai/claude-code-linux-*/claude",
    "codex": "npm/node_modules/.bin/codex",
    "kimi": "npm/node_modules/.bin/kimi",
    "opencode": "npm/node_modules/opencode-linux-*/bin/opencode",
}


def installed(pattern):
    """The file of `.tools/` that matches."""
    found = sorted((ROOT / ".tools").glob(pattern))
    if not found:
        missing(f".tools/{pattern} is missing; run .ci/install-tools (--all for soak tests)")
    return found[0]


class Sandbox:
    """Inside it, `URL` reaches whatever listens on `socket_path`, and nothing else is reachable."""

    def __init__(self, folder, key):
        self.home, self.project = folder / "home", folder / "project"
        self.socket_path = folder / "server.sock"
        self._log, self._bin = folder / "output.log", folder / "bin"
        for path in (self.home, self.project, self._bin, folder / "tmp"):
            path.mkdir()
        self._unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        if subprocess.run(["env", *self._unshare, "true"], capture_output=True).returncode:
            missing("`unshare` cannot make a network namespace here")
        self._environment = {
            "HOME": str(self.home),
            "TMPDIR": str(folder / "tmp"),
            "PATH": f"{self._bin}:{Path(sys.executable).parent}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "KIMI_API_KEY": key,
        }
        if "PYTHONPATH" in os.environ:
            self._environment["PYTHONPATH"] = os.environ["PYTHONPATH"]

    def provide(self, *programs):
        for name in programs:
            (self._bin / name).symlink_to(installed(_PROGRAMS[name]))

    @contextlib.contextmanager
    def connected_to(self, server):
        """Makes `URL` lead straight to a running server."""
        with socket.create_server(str(self.socket_path), family=socket.AF_UNIX) as listener:
            listener.listen(bridge.BACKLOG)
            route = (listener, socket.AF_INET, ("127.0.0.1", server.port))
            threading.Thread(target=bridge.forward, args=route, daemon=True).start()
            try:
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)

    def run(self, script, timeout_s=180):
        """Runs shell commands in the project's folder, and returns all that they printed."""
        inside = [sys.executable, bridge.__file__, self.socket_path, str(PORT)]
        with self._log.open("wb") as log:
            process = subprocess.Popen(
                [*self._unshare, *inside, "bash", "-euc", script],
                cwd=self.project,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        status, output = process.wait(), self._log.read_text(errors="replace")
        assert status == 0, f"exit status {status}:\n{output[-4000:]}"
        return output


@contextlib.contextmanager
def scratch_sandbox(key):
    with tempfile.TemporaryDirectory(prefix="agent-", dir="/tmp") as folder:  # a short socket path
        yield Sandbox(Path(folder), key)
