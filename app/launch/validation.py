"""Checks of a config that need no cluster. Serve ignores a key that it does not know, and finds
a bad value only after it has started."""

import errno
import socket
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, ServeDeploySchema

from app.config.document import ConfigFile
from app.config.settings import Settings, load_settings, unknown_key
from app.config.stages import Stage, engine_stages
from app.protocol.errors import ConfigError

_FOLLOW_FROM_ARGS = (
    "gang_scheduling_config",
    "ray_actor_options",
    "placement_group_bundles",
    "placement_group_strategy",
    "user_config",
)
_REPLICA_BOUNDS = ("min_replicas", "initial_replicas", "max_replicas")


def validate(config: ConfigFile) -> list[Settings]:
    """Returns the settings of each of our applications in the file."""
    config.require_application()
    _validate_as(ServeDeploySchema, config.document, config.name)
    return [_validate_application(application) for application in config.applications]


def require_free_port(config: ConfigFile) -> None:
    http = ServeDeploySchema.model_validate(config.document).http_options
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        socket.create_server((http.host, http.port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"port {http.port} is in use: stop what listens there, or change"
            raise ConfigError(f"{problem} http_options.port") from None
        raise ConfigError(f"http_options: cannot listen there: {error.strerror}") from None


def _validate_application(application: Mapping[str, Any]) -> Settings:
    settings = load_settings(application.get("args") or {})
    run_vllm = engine_stages(settings)
    for deployment in application.get("deployments", ()):
        _validate_deployment(deployment)
        if deployment["name"] in run_vllm:
            _validate_engine_deployment(deployment, run_vllm[deployment["name"]])
        elif deployment["name"] == Stage.PREFILL:
            raise ConfigError("deployments has a Prefill, but args has no prefill block")
    return settings


def _validate_deployment(deployment: Mapping[str, Any]) -> None:
    name = deployment["name"]
    _refuse_unknown([name], list(Stage), "deployments")
    if scaling := deployment.get("autoscaling_config"):
        base = AutoscalingConfig.default() if deployment.get("num_replicas") == "auto" else {}
        _validate_as(AutoscalingConfig, dict(base) | scaling, f"{name}.autoscaling_config")


def _validate_engine_deployment(deployment: Mapping[str, Any], settings: Settings) -> None:
    name, ranks = deployment["name"], settings.topology.data_parallel_size
    for key in _FOLLOW_FROM_ARGS:
        if key in deployment:
            raise ConfigError(f"remove the {name}'s {key}: it follows from args")
    counts = {"num_replicas": deployment.get("num_replicas")}
    if (scaling := deployment.get("autoscaling_config")) or counts["num_replicas"] == "auto":
        base = AutoscalingConfig.default() if counts["num_replicas"] else AutoscalingConfig()
        counts = {key: (scaling or {}).get(key, getattr(base, key)) for key in _REPLICA_BOUNDS}
    for key, count in counts.items():
        if count and count % ranks:
            raise ConfigError(
                f"the {name}'s {key} is {count}, but each of a gang's {ranks} data-parallel ranks "
                f"is a replica: set it to a multiple of {ranks}"
            )


def _validate_as(schema: type[BaseModel], value: Mapping[str, Any], place: str) -> None:
    _refuse_unknown_within(schema, value, place)
    try:
        schema.model_validate(value)
    except ValidationError as error:
        problems = (": ".join(filter(None, (_path(e["loc"]), e["msg"]))) for e in error.errors())
        raise ConfigError(f"{place}: {'; '.join(problems)}") from None
    except (ImportError, AttributeError) as error:  # Serve imports an autoscaling policy
        raise ConfigError(f"{place}: {error}") from None


def _refuse_unknown_within(schema: type[BaseModel], value: object, place: str) -> None:
    """Follows the schema into nested models, and lists of them."""
    if isinstance(value, list):
        for item in value:
            is_named = schema is DeploymentSchema and isinstance(item, dict)
            _refuse_unknown_within(schema, item, item.get("name", place) if is_named else place)
    elif isinstance(value, dict):
        _refuse_unknown(value, schema.model_fields, place)
        for key, nested in value.items():
            annotation = schema.model_fields[key].annotation
            for option in (annotation, *get_args(annotation)):
                if isinstance(option, type) and issubclass(option, BaseModel):
                    _refuse_unknown_within(option, nested, key)


def _refuse_unknown(keys: Iterable[object], known: Iterable[str], place: str) -> None:
    names = list(map(str, known))
    for key in keys:
        if key not in names:
            raise ConfigError(unknown_key(str(key), names, place))


def _path(location: Iterable[object]) -> str:
    return ".".join(map(str, location))
