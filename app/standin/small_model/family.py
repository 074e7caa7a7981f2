"""SmolLM2 as a model family. Its replies are read as K2's, with spare tokens for the markers."""

from tokenizers import Tokenizer

from app.kimi import formats
from app.kimi.family import Family
from app.kimi.prompt.writer import PromptWriter, compact_json
from app.kimi.vocabulary import Vocabulary, fetch
from app.protocol.adaptations import Adaptations
from app.protocol.conversation import Conversation, Message

_START, _END = "<|im_start|>", "<|im_end|>"
_CONTROL_TOKENS = {
    _START: _START,
    _END: _END,
    "[EOS]": "<|endoftext|>",
    formats.SECTION: "<repo_name>",
    formats.SECTION_END: "<reponame>",
    formats.CALL: "<file_sep>",
    formats.ARGUMENTS: "<filename>",
    formats.CALL_END: "<gh_stars>",
}
_QUESTION_CHARS = 300


class SmolVocabulary(Vocabulary):
    def __init__(self, source: str) -> None:
        self._tokenizer = Tokenizer.from_file(str(fetch(source, "tokenizer.json")))
        self._tokenizer.encode_special_tokens = True
        table = self._tokenizer.get_vocab()
        # Byte-level BPE writes a printable byte as itself, and the others from U+0100 on.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        byte_of = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
        added = self._tokenizer.get_added_tokens_decoder()
        self.pieces = [
            None if table[token] in added else bytes(byte_of[c] for c in token)
            for token in sorted(table, key=table.__getitem__)
        ]
        self.control = {name: table[token] for name, token in _CONTROL_TOKENS.items()}

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def write_prompt(
    out: PromptWriter, conversation: Conversation, family: Family, adaptations: Adaptations
) -> None:
    """ChatML. The model knows no calls, and would imitate turns that hold no text by ending its
    own at once. So such turns are left out, and each call is told with its result, by the user."""
    messages = conversation.messages
    if tools := conversation.callable_tools():
        _turn(out, "tool_declare", compact_json([tool.declaration for tool in tools]))
    if not (messages and messages[0].role == "system"):
        _turn(out, "system", family.default_system)
    calls = {call.id: f"{call.name}({call.arguments})" for m in messages for call in m.calls}
    question, results = "", ""
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        text = _text(message)
        if message.role == "tool":
            results += f"The tool {calls.get(message.call_id, '')} returned this:\n{text}\n\n"
        elif text:
            question = text[-_QUESTION_CHARS:] if message.role == "user" else question
            _turn(out, message.role, text)
        if results and (following is None or (following.role != "tool" and _text(following))):
            _turn(out, "user", f"{results}Using that, answer: {question}")
            results = ""
    out.control(_START)
    out.text("assistant\n" + (_text(conversation.prefix) if conversation.prefix else ""))


def _turn(out: PromptWriter, role: str, text: str) -> None:
    out.control(_START)
    out.text(f"{role}\n{text}")
    out.control(_END)
    out.text("\n")


def _text(message: Message) -> str:
    return "".join(part for part in message.parts if isinstance(part, str))


SMOLLM2 = Family(
    name="smollm2",
    checkpoint=r"smollm2(.[\d.]+[mb])?(.instruct)?",
    model_type="llama",
    format=formats.K2,
    write_prompt=write_prompt,
    thinks="never",
    own_vocabulary=SmolVocabulary,
    default_system="You are a helpful assistant.",
)
