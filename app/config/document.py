"""Reading a Serve config file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from app.config.settings import Settings, load_settings
from app.config.shipped import config_names, config_text
from app.protocol.errors import ConfigError

IMPORT_PATH = "app.main:build"


@dataclass(frozen=True)
class ConfigFile:
    name: str
    document: Mapping[str, Any]

    @property
    def applications(self) -> list[dict[str, Any]]:
        """Those of the file's applications that are this server."""
        listed = self.document.get("applications")
        return [
            application
            for application in (listed if isinstance(listed, Iterable) else ())
            if isinstance(application, dict)
            and str(application.get("import_path")).replace(":", ".") == "app.main.build"
        ]

    @property
    def application_names(self) -> list[str]:
        return [application.get("name", "default") for application in self.applications]

    def require_application(self) -> None:
        if not self.applications:
            raise ConfigError(f"{self.name} has no application whose import_path is {IMPORT_PATH}")

    @property
    def settings(self) -> Settings:
        """The `args` of the first application."""
        self.require_application()
        return load_settings(self.applications[0].get("args") or {})


def load_config(config: str) -> ConfigFile:
    """`config` is a file's path, or the name of a shipped config."""
    is_shipped = config in config_names() and not Path(config).is_file()
    try:
        text = config_text(config) if is_shipped else Path(config).read_bytes()
        document = yaml.safe_load(text)
        _refuse_repeated_keys(yaml.compose(text), config, seen=set())
    except OSError as error:
        raise ConfigError(f"cannot read {config}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{config} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{config} is not a Serve config: it has no `applications`")
    return ConfigFile(config, document)


def _refuse_repeated_keys(node: yaml.Node | None, name: str, seen: set[int]) -> None:
    """PyYAML, and so Serve, would keep only the last."""
    if id(node) in seen or not isinstance(node, yaml.CollectionNode):
        return
    seen.add(id(node))  # an alias repeats a node
    lines: dict[str, int] = {}
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ConfigError(
                    f"{name} has the key {key.value!r} twice, on lines {lines[key.value]} and "
                    f"{line}: merge them"
                )
            lines[key.value] = line
        _refuse_repeated_keys(child, name, seen)
