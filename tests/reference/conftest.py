"""The stepped engine, in each layout. Only the first is outside the soak tests."""

import pytest

from loadtest.harness.servers import shipped_config
from tests.e2e.conftest import launcher  # noqa: F401
from tests.reference.inputs import write_short_vocabulary
from tests.reference.stepped import stepped_engine
from tests.support import Pipeline

# In every layout the scheduler sees 20 blocks of 32 tokens, and has 64 tokens for a step.
SMALL = {"num_gpu_blocks_override": 21, "max_model_len": 624, "max_num_batched_tokens": 64}
SHARDED = {"distributed_executor_backend": "mp", "block_size": 16}
LAYOUTS = {
    "drafts": {
        "tensor_parallel_size": 1,
        "decode_context_parallel_size": 1,
        "distributed_executor_backend": "uni",
        "block_size": 32,
        "attention_backend": "FLASHMLA",
        "kv_offloading_size": None,  # with a connector, vLLM preempts no request that is in flight
    },
    "sharded drafts": SHARDED,
    "sharded": SHARDED
    | {"speculative_config": None, "kv_offloading_size": None, "attention_backend": "TRITON_MLA"},
}


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    """The Renderer and the Parser, with the short vocabulary."""
    write_short_vocabulary(folder := tmp_path_factory.mktemp("vocabulary"))
    return Pipeline("k2.6", tokenizer=str(folder))


@pytest.fixture(scope="session")
def oracle_of(record_testsuite_property):
    """Makes oracles. With `--junitxml`, the report has how much they checked, and how close."""
    from tests.reference.oracle import Oracle  # only the tests that run pay for transformers

    made = []

    def make(pipeline):
        made.append(Oracle(pipeline))
        return made[-1]

    yield make
    record_testsuite_property("largest_gap", max(oracle.largest_gap for oracle in made))
    record_testsuite_property("checked_tokens", sum(oracle.checked_tokens for oracle in made))


@pytest.fixture(scope="session")
def oracle(oracle_of, short):
    return oracle_of(short)


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=[pytest.mark.soak] * (name != "drafts")) for name in LAYOUTS],
)
def layout(request):
    return request.param


@pytest.fixture(scope="session")
def args(layout, short):
    own = {"tokenizer": short.settings.tokenizer, "stall_timeout_s": 1e6}
    return shipped_config("tiny", engine=SMALL | LAYOUTS[layout], **own)["applications"][0]["args"]


@pytest.fixture(scope="session")
def started(args):
    with stepped_engine(args) as engine:
        yield engine


@pytest.fixture
def engine(started):
    started.reset()
    return started
