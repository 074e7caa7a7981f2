"""The checks that send short prompts: of the APIs, and of what the model makes of them."""

import json
import re
import zlib
from dataclasses import replace
from functools import partial
from random import Random

import jsonschema

from app.cli.client.apis import (
    APIS,
    CHAT,
    ApiClient,
    Ending,
    ModelTurn,
    Question,
    ReceivedCall,
    ToolSpec,
    user,
)
from app.cli.verify import inputs
from app.cli.verify.examiner import (
    Check,
    CheckFailed,
    CheckSkipped,
    Examiner,
    Garbled,
    excerpt,
    require,
)
from app.kimi.families import FAMILIES

LOWEST_LOGPROB = -9_999
MIN_IMAGE_TOKENS = 64  # the image makes 256; a note in its place makes a few dozen at most
MIN_COMPRESSED_SHARE = 0.25  # zlib leaves about half of a paragraph, and far less of a loop
KNOWN_ANSWERS = {
    "What is 17 times 23? Answer with the number.": "391",
    "Repeat this exactly: seven amber kettles drift north": "seven amber kettles drift north",
    "中国的首都是哪个城市？请用中文回答。": "北京",
}


class ApiChecks:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner, self._model = examiner, examiner.model
        self._rng = Random()

    def all(self) -> list[Check]:
        return [
            *(Check(f"{api.name}-api", partial(self._api, api)) for api in APIS),
            *(Check(f"{api.name}-tools", partial(self._tool_loop, api)) for api in APIS),
            Check("streaming", self._streamed_equals_whole),
            Check("thinking", self._thinking),
            Check("image", self._image_reaches_the_prompt),
            Check("vision", self._image_is_seen, needs_kimi=True),
            Check("tool-use", self._unforced_call, needs_kimi=True),
            Check("coherence", self._coherence, needs_kimi=True),
            Check("logprobs", self._logprobs),
        ]

    def _api(self, api: ApiClient) -> str:
        for stream in (False, True):
            self._examiner.answer(api, Question([user("Say hello.")]), stream=stream)
        return f"{api.path} answers, whole and streamed"

    def _tool_loop(self, api: ApiClient) -> str:
        question, ids = Question([user(inputs.HARD_TASK)], tools=inputs.HARD_TOOLS), set()
        for number, tool in enumerate(inputs.HARD_TOOLS):
            forced = replace(question, forced_tool=tool.name)
            turn = self._examiner.ask(api, forced, stream=number % 2 == 0)
            call = _valid_call(turn, tool)
            require(call.id not in ids, f"two calls have the id {excerpt(call.id)}")
            ids.add(call.id)
            history = [*question.history, *turn.history, api.tool_result(call, "Done.")]
            question = replace(question, history=history)
        self._examiner.answer(api, replace(question, forbids_calls=True))
        return f"{len(ids)} calls fit their schemas, and an answer follows"

    def _streamed_equals_whole(self) -> str:
        history = [user(f"Record this: {json.dumps(inputs.FIXED_VALUE, ensure_ascii=False)}")]
        call = Question(history, tools=(inputs.FIXED_TOOL,), forced_tool=inputs.FIXED_TOOL.name)
        answer = Question(history, answer_schema=inputs.FIXED_SCHEMA)
        for api in APIS:
            for question in (call, answer):
                whole = self._examiner.ask(api, question)
                streamed = self._examiner.ask(api, question, stream=True)
                for form, turn in (("whole", whole), ("streamed", streamed)):
                    text = turn.calls[0].arguments if turn.calls else turn.text
                    fault = f"the {form} reply of {api.path} was altered: {excerpt(text)}"
                    require(_parse(text) == inputs.FIXED_VALUE, fault)
                require(
                    (whole.finish, whole.prompt_tokens)
                    == (streamed.finish, streamed.prompt_tokens),
                    f"streaming changes the finish reason or the prompt's size in {api.path}",
                )
        return "a call and an answer are the same streamed and whole, in each API"

    def _thinking(self) -> str:
        if not self._model.supports_reasoning:
            raise CheckSkipped("this model does not think")
        question = Question([user("Is 221 a prime number?")], low_effort=False)
        for api in APIS:
            turn = self._examiner.answer(api, question, stream=True)
            require(turn.reasoning.strip(), f"{api.path} returned no reasoning")
        require(
            self._prompt_tokens_after_call(reasoning="The tool will know the code. " * 10)
            > self._prompt_tokens_after_call(reasoning="The tool will know the code."),
            "reasoning that is sent back does not reach the next prompt",
        )
        family = FAMILIES.get(self._model.family)
        if not family or family.thinks != "optionally":
            return "reasoning is returned, and reaches the next prompt"
        off = replace(question, extra={"thinking": {"type": "disabled"}})
        require(not self._examiner.answer(CHAT, off).reasoning, "thinking cannot be turned off")
        return "reasoning is returned, reaches the next prompt, and can be turned off"

    def _prompt_tokens_after_call(self, reasoning: str) -> int:
        call = ReceivedCall("call_1", inputs.LOCKER_TOOL.name, '{"locker": 12}')
        function = {"name": call.name, "arguments": call.arguments}
        assistant = {
            "role": "assistant",
            "reasoning_content": reasoning,
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        }
        history = [user("What is the code of locker 12?"), assistant, CHAT.tool_result(call, "7")]
        question = Question(history, tools=(inputs.LOCKER_TOOL,), max_tokens=1)
        return self._examiner.ask(CHAT, question).prompt_tokens

    def _about_an_image(self, left: str, right: str) -> tuple[Question, Question]:
        """The question with its image, and without."""
        if not self._model.supports_image_in:
            raise CheckSkipped("this server takes no images")
        text = {"type": "text", "text": "Name the two colours in the image, left then right."}
        return Question([user([inputs.image_part(left, right), text])]), Question([user([text])])

    def _image_reaches_the_prompt(self) -> str:
        with_image, without = (
            self._examiner.ask(CHAT, replace(question, max_tokens=1)).prompt_tokens
            for question in self._about_an_image("red", "blue")
        )
        added = with_image - without
        require(added >= MIN_IMAGE_TOKENS, f"the image added only {added} tokens to the prompt")
        return f"an image adds {added} tokens to the prompt"

    def _image_is_seen(self) -> str:
        for left, right in (("green", "red"), ("yellow", "blue")):
            text = self._examiner.answer(CHAT, self._about_an_image(left, right)[0]).text
            fault = f"an image of {left} and {right} was described as {excerpt(text)}"
            require(re.search(f"{left}.*{right}", text, re.IGNORECASE | re.DOTALL), fault)
        return "the model names the colours of two images"

    def _unforced_call(self) -> str:
        history = [user("Look up the code of locker 12, and tell me.")]
        question = Question(history, tools=(inputs.LOCKER_TOOL,))
        turn = self._examiner.ask(CHAT, question, stream=True)
        call, code = _valid_call(turn, inputs.LOCKER_TOOL), str(self._rng.randrange(1000, 10_000))
        require(_parse(call.arguments) == {"locker": 12}, f"wrong call: {excerpt(call.arguments)}")
        history = [*history, *turn.history, CHAT.tool_result(call, code)]
        text = self._examiner.answer(CHAT, replace(question, history=history)).text
        require(code in text, f"the answer ignores the tool's result, {code}: {excerpt(text)}")
        return "the model chooses to call a tool, and uses the result"

    def _coherence(self) -> str:
        for prompt, expected in KNOWN_ANSWERS.items():
            text = self._examiner.answer(CHAT, Question([user(prompt)])).text
            require(expected in text.lower(), f"{prompt!r} was answered with {excerpt(text)}")
        prompt = "Explain in about 150 words of plain English how a hash table works."
        text = self._examiner.answer(CHAT, Question([user(prompt)]), stream=True).text
        data = text.encode(errors="replace")
        looping = len(zlib.compress(data)) < MIN_COMPRESSED_SHARE * len(data)
        require(not looping, f"the model repeats itself: {excerpt(text)}")
        english = sum(map(str.isascii, text)) > 0.9 * len(text)
        require(english and "key" in text.lower(), f"the text is garbled: {excerpt(text)}")
        return f"{len(KNOWN_ANSWERS)} known answers are right, and a paragraph is readable"

    def _logprobs(self) -> str:
        question = Question([user("Say hello.")], extra={"logprobs": True})
        try:
            tokens = self._examiner.whole_reply(CHAT, question)["choices"][0]["logprobs"]["content"]
            values = [token["logprob"] for token in tokens]
        except (LookupError, TypeError) as error:
            raise CheckFailed(f"the reply has no logprobs: {error!r}") from None
        require(values, "the reply has no logprobs")
        for value in values:  # JSON has no NaN, so one arrives as null or as the lowest logprob
            if not isinstance(value, int | float) or not LOWEST_LOGPROB < value <= 1e-3:
                raise Garbled(f"a sampled token has the logprob {value!r}: the logits hold NaN")
        return f"{len(values)} sampled tokens have finite logprobs"


def _valid_call(turn: ModelTurn, tool: ToolSpec) -> ReceivedCall:
    names = [call.name for call in turn.calls]
    require(
        names == [tool.name] and turn.finish is Ending.CALLS,
        f"expected one call to {tool.name}, but got {names} and the finish: {turn.finish}",
    )
    try:
        jsonschema.validate(_parse(turn.calls[0].arguments), tool.parameters)
    except jsonschema.ValidationError as error:
        raise CheckFailed(
            f"a call to {tool.name} breaks its schema: {error.message[:200]}"
        ) from None
    return turn.calls[0]


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise CheckFailed(f"expected JSON, but got {excerpt(text)}") from None
