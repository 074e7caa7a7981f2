"""Starting servers on loopback, finding their processes, and ending only those."""

import contextlib
import copy
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import yaml

from app.config.shipped import config_text
from app.config.stages import VLLM_STAGES

T = TypeVar("T")
BIN = Path(sys.executable).parent
SERVE_RUN, KIMI_RUN = (BIN / "serve", "run"), (BIN / "kimi-serve", "run")
START_TIMEOUT_S = 600
# Ray's fixed ranges leave these out. One that the kernel picks may go to Ray before it is used.
_PORTS = iter(random.sample(range(20_000, 30_000), 10_000))
_FAILED = re.compile("DEPLOY_FAILED|Failed to update the deployments|Exception in Replica")


def free_port() -> int:
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def wait_for(condition: Callable[[], T], timeout_s: float, what: str, period_s: float = 0.25) -> T:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(period_s)
    return result


def loopback_environment(folder: Path) -> dict[str, str]:
    """Left alone, Ray listens on the machine's address and asks cloud metadata addresses which
    provider it runs on, and vLLM reports usage."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    foreign = ("RAY_ADDRESS", "KIMI_API_KEYS", "KIMI_STORE_URL", "XDG_STATE_HOME", "OTEL_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return inherited | {
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


class Server:
    """Commands that together serve on one port. Use it in a `with` block."""

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self.folder = Path(
            tempfile.mkdtemp(prefix="kimi-", dir="/tmp")
        )  # sockets need a short path
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = loopback_environment(self.folder) | (environment or {})
        self._commands: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = self.processes()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=5)
        if kept := os.environ.get("KIMI_KEEP_LOGS"):
            Path(kept, f"{self.folder.name}.log").write_text(self.log())
        shutil.rmtree(self.folder, ignore_errors=True)

    def spawn(self, *command: object, **variables: str) -> None:
        with (self.folder / "output.log").open("ab") as log:
            self._commands.append(
                subprocess.Popen(
                    list(map(str, command)), env=self.environment | variables, stdout=log,
                    stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL, start_new_session=True,
                )
            )  # fmt: skip

    def log(self) -> str:
        return (self.folder / "output.log").read_text(errors="replace")

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Our commands and their descendants, orphans too, whose command line starts so."""
        sessions = {command.pid for command in self._commands}
        found: dict[int, psutil.Process] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid not in found and os.getsid(process.pid) in sessions:
                    found |= {p.pid: p for p in (process, *process.children(recursive=True))}
        return [process for process in found.values() if title_of(process).startswith(title)]

    def healthy(self) -> bool:
        try:
            with urllib.request.urlopen(f"{self.url}/health", timeout=5) as response:
                return response.status == 200
        except OSError:
            return False

    def wait_until_healthy(self) -> None:
        def ready() -> bool:
            log = self.log()
            if any(command.poll() for command in self._commands) or _FAILED.search(log):
                raise RuntimeError(f"the server failed to start:\n{log[-6000:]}")
            return self.healthy()

        wait_for(ready, START_TIMEOUT_S, "the server to start", period_s=2)


def title_of(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def shipped_config(
    name: str, deployments: dict[str, dict[str, Any]] | None = None, **args: Any
) -> dict[str, Any]:
    return edited_config(config_text(name), deployments, **args)


def edited_config(
    text: str, deployments: dict[str, dict[str, Any]] | None = None, **args: Any
) -> dict[str, Any]:
    """A config, with some `args` and some options of its deployments replaced."""
    config = yaml.safe_load(text)
    application = config["applications"][0]
    engine = application["args"]["engine"] | args.pop("engine", {})
    application["args"] |= args | {"engine": engine}
    listed = {entry["name"]: entry for entry in application.get("deployments", ())}
    for name, changes in (deployments or {}).items():
        deployment = listed.setdefault(name, {"name": name})
        if changes.keys() & {"num_replicas", "autoscaling_config"}:
            deployment.pop("num_replicas", None)
            deployment.pop("autoscaling_config", None)
        deployment |= changes
    application["deployments"] = list(listed.values())
    return config


class Product(Server):
    """This application, under `serve run` or `kimi-serve run`."""

    def run(self, config: dict[str, Any], *, command: tuple[object, ...] = SERVE_RUN) -> Self:
        self.spawn(*command, self._write(config))
        self.config, self.command = config, self._commands[-1]
        return self

    def start(self, config: dict[str, Any], *, command: tuple[object, ...] = SERVE_RUN) -> Self:
        self.run(config, command=command).wait_until_healthy()
        self.wait_until_settled()
        return self

    def start_head(self, *options: str) -> str:
        """Starts a Ray cluster for `deploy`, and returns its address."""
        generate = [str(BIN / "ray"), "get-auth-token", "--generate"]
        subprocess.run(generate, env=self.environment, check=True, capture_output=True)
        port = free_port()
        head = ("start", "--head", "--block", f"--port={port}")
        self.spawn(BIN / "ray", *head, *options, PYTHONUNBUFFERED="1")
        wait_for(lambda: "Ray runtime started" in self.log(), 120, "Ray's head")
        return f"127.0.0.1:{port}"

    def deploy(self, config: dict[str, Any]) -> None:
        """Applies a changed config to the running server."""
        command = [BIN / "serve", "deploy", self._write(config), "--address", self._dashboard()]
        subprocess.run(
            list(map(str, command)), env=self.environment, check=True, capture_output=True
        )

    def application(self) -> dict[str, Any]:
        return json.loads(self._get(f"{self._dashboard()}/api/serve/applications/"))[
            "applications"
        ]["kimi"]

    def replicas(self, deployment: str, state: str | None = "RUNNING") -> list[dict[str, Any]]:
        """Serve lists none while it builds a new config."""
        replicas = self.application()["deployments"].get(deployment, {}).get("replicas", [])
        return [replica for replica in replicas if state in (None, replica["state"])]

    def settled(self) -> bool:
        """Whether each deployment has all its replicas, and each of those is really there."""
        application = self.application()
        deployments = application["deployments"].values()
        replicas = [replica for deployment in deployments for replica in deployment["replicas"]]
        cores = [
            p for p in self.processes("VLLM::EngineCore") if p.status() != psutil.STATUS_ZOMBIE
        ]
        return (
            application["status"] == "RUNNING"
            and len(replicas)
            == sum(deployment["target_num_replicas"] for deployment in deployments)
            and all(r["state"] == "RUNNING" and _is_alive(r["pid"]) for r in replicas)
            and len(cores)
            == sum(len(d["replicas"]) for d in deployments if d["name"] in VLLM_STAGES)
        )

    def wait_until_settled(self) -> None:
        wait_for(
            lambda: self.settled() and self.healthy(), START_TIMEOUT_S, "every replica", period_s=2
        )

    def metrics_addresses(self) -> list[str]:
        listing = self.folder / "ray" / "prom_metrics_service_discovery.json"
        return json.loads(listing.read_text())[0]["targets"]

    def metrics(self) -> str:
        return "".join(
            self._get(f"http://{address}/metrics") for address in self.metrics_addresses()
        )

    def replica_logs(self, deployment: str = "") -> str:
        logs = (self.folder / "ray" / "session_latest" / "logs" / "serve").glob(
            f"replica_kimi_{deployment}*"
        )
        return "".join(path.read_text(errors="replace") for path in logs)

    def token(self) -> str:
        return (self.folder / ".ray" / "auth_token").read_text().strip()

    def _get(self, url: str) -> str:
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.token()}"})
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.read().decode()

    def _dashboard(self) -> str:
        """Ray takes the next port when its usual one is busy, so ask the process."""
        for process in self.processes():
            if "dashboard/dashboard.py" in title_of(process):
                ports = {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}
                return f"http://127.0.0.1:{min(port for port in ports if port >= 8265)}"
        raise RuntimeError("Ray's dashboard is not running")

    def _write(self, config: dict[str, Any]) -> Path:
        config = copy.deepcopy(config)
        config["http_options"] = {"host": "127.0.0.1", "port": self.port}
        path = self.folder / "config.yaml"
        path.write_text(yaml.safe_dump(config))
        return path


def _is_alive(pid: int) -> bool:
    return psutil.pid_exists(pid) and bool(title_of(psutil.Process(pid)))
