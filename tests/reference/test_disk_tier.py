"""The disk tier on vLLM's GPU worker: a restored turn is that of transformers."""

import pytest

from loadtest.harness.servers import shipped_config, wait_for
from tests.reference.conftest import LAYOUTS, SMALL
from tests.reference.inputs import generation, words
from tests.reference.scenarios import together
from tests.reference.stepped import stepped_engine

pytestmark = pytest.mark.soak
BLOCKS = 3  # of 32 tokens, in each prompt


def test_it_survives_a_restart_and_its_faults_cost_a_recompute(short, oracle, tmp_path):
    engine_arguments = SMALL | LAYOUTS["drafts"] | {"kv_offloading_size": 0.125}
    own = {"tokenizer": short.settings.tokenizer, "stall_timeout_s": 1e6}
    own["disk_cache"] = {"folder": str(tmp_path), "gib": 1}
    args = shipped_config("tiny", engine=engine_arguments, **own)["applications"][0]["args"]
    prompts = [words(100, seed) for seed in range(3)]
    files = []

    def cached_tokens(engine, prompt, **options):
        ((request, reply),) = together(engine, generation(prompt, max_tokens=2, **options))
        oracle.check(request, reply)
        return reply.cached_tokens

    def new_files(engine):
        engine.step()
        new = set(tmp_path.rglob("*.bin")).difference(*files)
        has_checksums = all(path.stat().st_size % 8 == 4 for path in new)
        return new if len(new) == BLOCKS and has_checksums else None

    with stepped_engine(args) as engine:
        for prompt in prompts:
            assert cached_tokens(engine, prompt) == 0
            files.append(wait_for(lambda: new_files(engine), 120, "the blocks to be written"))
    for path in files[1]:
        path.write_bytes(bytes(path.stat().st_size))
    for path in files[2]:
        path.write_bytes(b"cut short")
    with stepped_engine(args) as engine:
        assert cached_tokens(engine, prompts[0], salt="second") == 0
        assert [cached_tokens(engine, prompt) for prompt in prompts] == [32 * BLOCKS, 0, 0]
