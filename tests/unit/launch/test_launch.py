"""Building the application, and which stages a change to `args` restarts. No cluster runs."""

import os
import re
import socket
from argparse import Namespace
from concurrent.futures import Future
from unittest import mock

import pytest
from ray._private.ray_constants import ENABLE_RAY_CLUSTERS_ENV_VAR
from ray.serve._private.build_app import build_app
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.controller import ServeController
from ray.serve._private.default_impl import get_controller_impl
from ray.serve._private.deploy_utils import get_deploy_args
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview

from app.cli.commands import run
from app.cli.commands.run import with_defaults
from app.cluster.ray_compat import parse_serve_run
from app.config.document import ConfigFile
from app.config.limits import Limits
from app.config.settings import Settings, load_settings
from app.config.stages import LIVE_ENGINE_KEYS, RESTART_KEYS, Stage
from app.launch import controller, environment, status, validation
from app.launch.environment import BOOTSTRAP
from app.main import build
from app.protocol.errors import ConfigError
from tests.support import ROOT

ARGS = {"model": "moonshotai/Kimi-K2.6", "worker": "replay"}
FOUR_STAGES = {"Ingress", "Renderer", "Parser", "Engine"}
SHORTEST = {"applications": [{"import_path": "app.main:build", "args": ARGS}]}


def sent_to_the_controller(args):
    """Each deployment's config, by the steps of Serve's task that builds a config's application."""
    application = build_app(build(args), name="kimi", make_deployment_handle=lambda *_: None)
    with mock.patch("ray.get_runtime_context"):
        return {
            deployment.name: DeploymentConfig.from_proto_bytes(
                get_deploy_args(
                    deployment.name,
                    deployment._replica_config,
                    deployment_config=deployment._deployment_config,
                    version=f"a digest of {args}",
                )["deployment_config_proto_bytes"]
            )
            for deployment in application.deployments
        }


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        ({"limits": {"images": 3}}, {"Renderer"}),
        ({"slow_client_timeout_s": 9}, {"Ingress"}),
        ({"max_resumes": 1}, {"Ingress", "Parser"}),
        ({"max_waiting_requests": 1, "stream_interval_ms": 5, "stall_timeout_s": 9}, set()),
        ({"engine": {"max_num_seqs": 8}}, FOUR_STAGES),
        ({"model": "moonshotai/Kimi-K2.5"}, FOUR_STAGES),
    ],
)
def test_a_change_restarts_only_the_stages_that_read_it(change, restarted):
    before, after = sent_to_the_controller(ARGS), sent_to_the_controller(ARGS | change)
    assert {name for name in before if before[name].version != after[name].version} == restarted


@pytest.mark.parametrize(
    ("change", "restarted"), [({"min_tokens": 9}, set()), ({"engine": {"seed": 1}}, {"Prefill"})]
)
def test_a_prefill_block_adds_a_deployment_that_restarts_alone(change, restarted):
    before, after = (sent_to_the_controller(ARGS | {"prefill": block}) for block in ({}, change))
    assert before.keys() - sent_to_the_controller(ARGS).keys() == {"Prefill"}
    assert {name for name in before if before[name].version != after[name].version} == restarted


def test_a_running_engine_is_sent_the_keys_that_need_no_reload():
    engine = sent_to_the_controller(ARGS | {"max_waiting_requests": 1})["Engine"]
    assert engine.user_config["max_waiting_requests"] == 1
    assert "engine" not in engine.user_config


def keys_behind(name):
    """The fields of the settings that a field or property reads."""
    read = set()

    class Recording(type(load_settings(ARGS))):
        def __getattribute__(self, attribute):
            read.add(attribute)
            return super().__getattribute__(attribute)

    settings = Recording.model_validate(load_settings(ARGS).model_dump())
    read.clear()
    getattr(settings, name, None)
    return read & Settings.model_fields.keys()


@pytest.mark.parametrize("stage", sorted(map(Stage, FOUR_STAGES)))
def test_a_stage_is_told_of_every_key_that_its_source_reads(stage):
    source = "".join(path.read_text() for path in (ROOT / "app" / stage.lower()).rglob("*.py"))
    read = {key for name in re.findall(r"settings\.(\w+)", source) for key in keys_behind(name)}
    limits = set(re.findall(r"limits\.(\w+)", source)) & Limits.model_fields.keys()
    told = RESTART_KEYS[stage]
    if stage is Stage.ENGINE:  # vLLM uses the name only as a label of its metrics
        told = told | LIVE_ENGINE_KEYS | {"served_model_name"}
    assert read and read - {"limits"} <= told
    assert "limits" in told or {f"limits.{key}" for key in limits} <= told


def test_run_completes_the_shortest_config_and_keeps_what_a_config_sets():
    document = with_defaults(ConfigFile("short", SHORTEST)).document
    assert document["http_options"] == {"host": "127.0.0.1"}
    assert document["controller_options"]["runtime_env"]["env_vars"].keys() == BOOTSTRAP.keys()
    own = {"runtime_env": {"env_vars": {"RAY_SERVE_HAPROXY_NBTHREAD": "4"}}}
    document = with_defaults(ConfigFile("own", SHORTEST | {"controller_options": own})).document
    variables = document["controller_options"]["runtime_env"]["env_vars"]
    assert variables["RAY_SERVE_HAPROXY_NBTHREAD"] == "4"


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = ConfigFile("a", SHORTEST | {"http_options": {"host": "127.0.0.1", "port": port}})
        with pytest.raises(ConfigError, match=f"port {port} is in use"):
            validation.require_free_port(config)
    validation.require_free_port(config)


def overview(state, message):
    return ApplicationStatusOverview(state, message, last_deployed_time_s=0, deployments={})


def test_a_failure_that_may_pass_is_left_to_serves_retries_and_then_reported():
    message = "Error:\nTraceback:\n  File x\ntorch.OutOfMemoryError: CUDA out of memory.\n"
    status.raise_if_failed(overview(ApplicationStatus.DEPLOYING, message))
    with pytest.raises(ConfigError, match=r"OutOfMemoryError: CUDA out of memory\.$"):
        status.raise_if_failed(overview(ApplicationStatus.DEPLOY_FAILED, message))


def test_a_config_error_is_reported_at_once_with_all_its_lines():
    message = "Traceback:\n  File x\napp.protocol.errors.ConfigError: no driver\n- no compiler\n"
    with pytest.raises(ConfigError, match=r"^no driver\n- no compiler$"):
        status.raise_if_failed(overview(ApplicationStatus.DEPLOYING, message))


def test_serves_controller_shuts_down_only_after_the_requests_have_ended():
    actor_class, ending = get_controller_impl().__ray_metadata__.modified_class, Future()
    actor = actor_class.__new__(actor_class)
    with (
        mock.patch.object(ServeController, "shutdown") as shutdown,
        mock.patch.object(controller, "_end_requests") as task,
        mock.patch.object(controller, "on_this_node", dict),
    ):
        task.options().remote().future.return_value = ending
        controller._end_requests_before_shutdown(ConfigFile("a", SHORTEST))
        actor.shutdown()
        shutdown.assert_not_called()
        ending.set_result(None)
        actor.shutdown()
        shutdown.assert_called_once_with(actor)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a.yaml"], ("a.yaml", True)),
        (["--address", "b.yaml", "a.yaml", "--non-blocking"], ("a.yaml", False)),
    ],
)
def test_serve_runs_arguments_are_read_as_it_reads_them(arguments, expected):
    assert parse_serve_run(arguments) == expected


@pytest.mark.parametrize(("address", "is_on_loopback"), [(None, True), ("head:6379", False)])
def test_run_keeps_only_a_cluster_of_its_own_on_loopback(address, is_on_loopback):
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch.object(run, "_check_files"),
        mock.patch.object(validation, "require_free_port"),
        mock.patch("app.launch.launcher.run") as launch,
    ):
        run.run(Namespace(config="replay", address=address, drain_seconds=1))
        assert (os.environ.get(ENABLE_RAY_CLUSTERS_ENV_VAR) == "0") == is_on_loopback
    assert launch.call_args.args[1] == (address or "local")


def test_a_variable_that_the_operator_set_keeps_its_value():
    with mock.patch.dict(os.environ, RAY_SERVE_HAPROXY_NBTHREAD="4"):
        environment.apply()
        assert os.environ["RAY_SERVE_HAPROXY_NBTHREAD"] == "4"
        assert os.environ["RAY_SERVE_ENABLE_HA_PROXY"] == "1"


def test_haproxys_folder_is_refused_if_others_can_enter_it_or_it_is_a_link(tmp_path):
    folder = environment.private_folder(tmp_path / "own")
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(PermissionError):
        environment.private_folder(tmp_path / "link")
    folder.chmod(0o755)
    with pytest.raises(PermissionError):
        environment.private_folder(folder)
