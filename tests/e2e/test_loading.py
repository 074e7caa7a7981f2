"""An Engine whose model load hangs."""

import pytest

from loadtest.harness.servers import shipped_config, title_of, wait_for
from tests.support import tokenizer_for

pytestmark = pytest.mark.soak


def test_a_loading_engine_can_be_stopped_and_a_slow_load_times_out(launcher):
    def config(**args):
        return shipped_config("replay", tokenizer=tokenizer_for("k2.6"), **args)

    def loading_cores():
        engines = server.processes("ray::ServeReplica:kimi:Engine")
        children = [child for engine in engines for child in engine.children()]
        return [child for child in children if "spawn_main" in title_of(child)]

    server = launcher.fresh().run(config())
    (core,) = wait_for(loading_cores, 400, "an engine core to start loading")
    core.suspend()
    server.deploy(config(load_timeout_s=1, engine={"max_num_seqs": 8}))
    wait_for(lambda: not title_of(core), 120, "the hung load to be stopped")
    wait_for(lambda: "did not load within 1 s" in server.log(), 300, "the next load to time out")
