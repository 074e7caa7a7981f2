"""`vllm bench serve` and lm-eval, as docs/clients.md runs them, against `/v1/completions`."""

import json
import math

import pytest
import yaml

from tests.e2e.agents.sandbox import URL, installed, scratch_sandbox
from tests.e2e.client import KEYS
from tests.support import small_model_folder

pytestmark = pytest.mark.soak
QUESTIONS = [{"question": f"What is {n} plus {n}?", "answer": str(2 * n)} for n in range(4)]


@pytest.fixture
def sandbox(server):
    with scratch_sandbox(KEYS[0]) as sandbox, sandbox.connected_to(server):
        yield sandbox


def test_vllm_bench_serve(sandbox):
    # The tokenizer only makes up the prompts. Kimi's own needs code from its checkpoint.
    options = f"--model kimi --max-concurrency 256 --tokenizer {small_model_folder()}"
    options += " --save-result --result-filename result.json"
    output = sandbox.run(f"OPENAI_API_KEY=$KIMI_API_KEY vllm bench serve {options}", timeout_s=600)
    result = json.loads((sandbox.project / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (1000, 1000 * 128), output


def lm_eval(sandbox, **task):
    """Runs a task over `QUESTIONS`, and returns what the server answered to each."""
    (sandbox.project / "sums.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task |= {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    (sandbox.project / "sums.yaml").write_text(yaml.safe_dump(task))
    sandbox.run(
        f"HF_HUB_OFFLINE=1 OPENAI_API_KEY=$KIMI_API_KEY {installed('lm-eval/bin/lm_eval')} "
        "--model local-completions --tasks sums --include_path . --log_samples --output_path out "
        f"--model_args model=kimi,base_url={URL}/v1/completions,auth_token=$KIMI_API_KEY"
    )
    (samples,) = sandbox.project.glob("out/*/samples_sums*.jsonl")
    return [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]


def test_lm_eval_generates(sandbox):
    metrics = [{"metric": "exact_match"}]
    answers = lm_eval(
        sandbox, output_type="generate_until", doc_to_target="answer", metric_list=metrics
    )
    assert len(answers) == len(QUESTIONS)
    assert all(text.strip() for (text,) in answers)


def test_lm_eval_scores_choices_by_the_prompts_logprobs(sandbox):
    task = {
        "doc_to_choice": ["even", "odd"],
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    answers = lm_eval(sandbox, output_type="multiple_choice", **task)
    logprobs = [float(logprob) for choices in answers for logprob, _ in choices]
    assert len(logprobs) == 2 * len(QUESTIONS)
    assert all(-math.inf < logprob <= 0 for logprob in logprobs)
