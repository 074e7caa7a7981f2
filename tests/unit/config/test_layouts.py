"""Gangs and the prefill/decode split: their settings, placement and estimates."""

import socket

import pytest

from app.cluster.placement import engine_placement
from app.config.document import load_config
from app.config.settings import load_settings
from app.config.stages import apply_live_values, live_values
from app.engine.gang import rank_bundles
from app.engine.ports import reserve_port
from app.sizing.hardware import Layout
from app.sizing.step_time import StepTime, Work

K26 = {"model": "moonshotai/Kimi-K2.6"}


def test_the_prefills_arguments_replace_and_remove_the_engines():
    engine = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8, "block_size": 64}
    own = {"tensor_parallel_size": 4, "decode_context_parallel_size": 4, "block_size": None}
    settings = load_settings(K26 | {"engine": engine, "prefill": {"engine": own}})
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    assert settings.engine == engine | {"kv_transfer_config": transfer}
    assert settings.for_prefill().engine == {
        "tensor_parallel_size": 4,
        "decode_context_parallel_size": 4,
        "kv_transfer_config": transfer | {"kv_role": "kv_producer"},
    }


def test_a_running_replica_takes_a_new_threshold():
    running = load_settings(K26 | {"prefill": {}})
    apply_live_values(running, live_values(load_settings(K26 | {"prefill": {"min_tokens": 5}})))
    assert running.prefill.min_tokens == 5


def test_a_gang_is_one_placement_group_of_a_replica_per_rank():
    engine = {"tensor_parallel_size": 4, "data_parallel_size": 2}
    options = engine_placement(load_settings(K26 | {"engine": engine}))
    assert options["gang_scheduling_config"].gang_size == options["num_replicas"] == 2
    assert options["placement_group_bundles"] == [{"GPU": 1}] * 4
    assert "gang_scheduling_config" not in engine_placement(load_config("kimi").settings)


def test_each_rank_gets_bundles_of_one_node_and_rank_0_those_of_its_own():
    nodes = dict(enumerate("babaabab"))
    shares = [rank_bundles(nodes, "b", rank, ranks=4) for rank in range(4)]
    assert [{nodes[index] for index in share} for share in shares] == [{"b"}, {"b"}, {"a"}, {"a"}]
    assert sorted(index for share in shares for index in share) == list(nodes)


def test_a_reserved_port_is_kept_for_a_listener():
    port = reserve_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    socket.create_server(("127.0.0.1", port)).close()


def layout(**engine):
    return Layout.of("k2.6", K26["model"], engine)


def test_ranks_share_the_experts_but_not_the_dense_weights():
    assert layout().replica_weights_gb == 595
    assert layout(data_parallel_size=16).replica_weights_gb == 23 + (595 - 23) / 16


def test_one_ranks_prefill_slows_the_whole_gang():
    model = StepTime(layout(tensor_parallel_size=8, data_parallel_size=2), "H200")
    decode, prefill = Work(sequences=8, decode_context=800_000), Work().add_prefill(8_192, 50_000)
    assert model.seconds(decode, prefill) > 10 * model.seconds(decode, decode)
