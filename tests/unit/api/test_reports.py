"""The requests of `tests/data/reports.jsonl`, each of a kind in public bug reports."""

import json
from array import array

import pytest

from app.parser.reply import reply_offline
from app.protocol.context import RequestContext
from app.protocol.errors import ApiError
from app.util.pixels import decode_image
from tests.support import DATA, pipeline, read_lines
from tests.unit.engine.matching import allows

# Those with a `setup` need a full server. tests/unit/api/test_open_stream.py has their events.
CASES = [case for case in read_lines(DATA / "reports.jsonl") if "setup" not in case]


class Result:
    """The case's tokens, or the replay worker's own turn, through the Renderer and the Parser."""

    def __init__(self, case, request, request_id):
        kimi, self.status, self.text = pipeline(case["family"], worker="replay"), 200, ""
        try:
            job = kimi.job(request, case["api"], context=RequestContext(request_id))
        except ApiError as error:
            self.status, self.reply = error.status, {"error": error.message}
            return
        self.prompt = kimi.text(request, case["api"])
        self.pictures = kimi.prompt(request, case["api"]).pictures
        own_turn = array("i", job.generation.choices[0].worker_args["script"]).tolist()
        ids = case.get("token_ids", own_turn)
        if (
            ids is not own_turn
            and job.generation.grammar
            and not allows(case["family"], request, ids)
        ):
            ids = own_turn
        self.reply = json.loads(reply_offline(kimi.replying, job.reply, 9, ids, None))

    @property
    def message(self):
        return self.reply["choices"][0]["message"]

    def at(self, path):
        value = self.reply
        for step in path.split("."):
            value = value[int(step) if step.isdigit() else step]
        return value


def holds(case, result, check, value):
    match check:
        case "any":
            return any(holds(case, result, *pair) for option in value for pair in option.items())
        case "status":
            return result.status == value
        case "prompt_has" | "prompt_lacks":
            return (value in result.prompt) == (check == "prompt_has")
        case "prompt_ends":
            return result.prompt.endswith(value)
        case "reply_has" | "reply_lacks":
            return (value in json.dumps(result.reply)) == (check == "reply_has")
        case "content_has":
            return value in result.message["content"]
        case "arguments":
            return json.loads(result.message["tool_calls"][0]["function"]["arguments"]) == value
        case "first_block":
            return result.reply["content"][0]["type"] == value
        case "has":
            return len([result.at(path) for path in value]) > 0  # `at` raises for a missing one
        case "numbers":
            return all(isinstance(result.at(path), float) for path in value)
        case "ids_differ":
            other = Result(case, case["next_request"], "next")
            return result.message["tool_calls"][0]["id"] != other.message["tool_calls"][0]["id"]
        case "pixels":
            return list(decode_image(result.pictures[0].data).tobytes()[::3]) == value
    raise KeyError(check)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reported_request_gets_the_right_result(case):
    result = Result(case, case["request"], "first")
    for check, value in case["expect"].items():
        assert holds(case, result, check, value), (case["right"], result.reply)
