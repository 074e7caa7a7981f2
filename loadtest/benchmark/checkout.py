"""Another checkout of this project, served from its own environment beside ours."""

import os
from pathlib import Path

import yaml

from loadtest.harness.servers import Server, free_port


class Checkout(Server):
    def __init__(self, root: Path) -> None:
        self._root, self._bin = root, root / ".venv" / "bin"
        super().__init__({"PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}"})

    def start(self, tokenizer: Path) -> None:
        """Serves its own `configs/replay.yaml`."""
        config = yaml.safe_load((self._root / "configs" / "replay.yaml").read_text())
        config["applications"][0]["args"]["tokenizer"] = str(tokenizer)
        config["http_options"] = {"host": "127.0.0.1", "port": self.port}
        # Our own cluster has the usual ports.
        variables = config["controller_options"]["runtime_env"]["env_vars"]
        for name in ("RAY_SERVE_HAPROXY_STATS_PORT", "RAY_SERVE_HAPROXY_METRICS_PORT"):
            variables[name] = str(free_port())
        for name in ("SOCKET_PATH", "EXPORTER_SOCKET_PATH", "CONFIG_FILE_LOC", "SERVER_STATE_FILE"):
            variables[f"RAY_SERVE_HAPROXY_{name}"] = str(self.folder / name.lower())
        variables["RAY_SERVE_HAPROXY_SERVER_STATE_BASE"] = str(self.folder)
        variables["RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT"] = "30500"
        path = self.folder / "config.yaml"
        path.write_text(yaml.safe_dump(config))
        self.spawn("env", f"--chdir={self._root}", self._bin / "serve", "run", path)
        self.wait_until_healthy()
