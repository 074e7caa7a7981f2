"""Text to token ids and back, read from a checkpoint's data files without running its code."""

import base64
import json
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from app.kimi import formats
from app.kimi.family import Family
from app.protocol.errors import ConfigError

CONTROL_IDS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_MAX_PIECE, _MAX_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")


class Vocabulary:
    pieces: list[bytes | None]  # each id's bytes; None for a control token
    control: dict[str, int]  # by Kimi's names

    def encode(self, text: str) -> list[int]:
        """Never yields a control token, even if the text spells one."""
        raise NotImplementedError

    @cached_property
    def control_names(self) -> dict[int, str]:
        return {token: name for name, token in self.control.items()}

    def decode(self, ids: list[int]) -> str:
        """Returns text for people to read, with control tokens spelled out."""
        spelled = (self.pieces[i] or self.control_names.get(i, "").encode() for i in ids)
        return b"".join(spelled).decode(errors="replace")

    def stop_ids(self, format: formats.Format) -> list[int]:
        return [self.control[name] for name in format.stop_tokens]


class KimiVocabulary(Vocabulary):
    def __init__(self, source: str) -> None:
        lines = fetch(source, "tiktoken.model").read_bytes().splitlines()
        ranked = sorted((int(rank), piece) for piece, rank in map(bytes.split, filter(None, lines)))
        self.pieces = [base64.b64decode(piece) for _, piece in ranked]
        self.pieces += [None] * CONTROL_IDS
        table = json.loads(fetch(source, "tokenizer_config.json").read_bytes())
        self.control = {v["content"]: int(k) for k, v in table["added_tokens_decoder"].items()}

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken

        ranks = {piece: rank for rank, piece in enumerate(self.pieces) if piece}
        return tiktoken.Encoding(
            "kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )

    def encode(self, text: str) -> list[int]:
        if len(text) <= _MAX_RUN:
            return self._encoding.encode_ordinary(text)
        ids: list[int] = []
        for piece in _chunks(text):
            ids += self._encoding.encode_ordinary(piece)
        return ids


def _chunks(text: str) -> Iterator[str]:
    """Moonshot's tokenizer splits long input into these chunks, which changes the token ids."""
    for offset in range(0, len(text), _MAX_PIECE):
        piece, start = text[offset : offset + _MAX_PIECE], 0
        for run in _LONG_RUN.finditer(piece):
            for end in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                yield piece[start:end]
                start = end
        yield piece[start:]


def is_hub_name(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not Path(source).is_dir()


def fetch(source: str, filename: str) -> Path:
    """Finds or downloads one file of `source`: a folder, a hub name, or `name@revision`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise ConfigError(f"the tokenizer folder {source} has no {filename}")
        return folder / filename
    name, _, revision = source.partition("@")
    if not is_hub_name(name):
        raise ConfigError(f"the tokenizer {source} is neither a folder nor a hub name")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, filename, revision=revision or None))
    except Exception as error:
        raise ConfigError(
            f"{source} is no folder, and its {filename} could not be fetched from the hub "
            f"({type(error).__name__}). Set `tokenizer` or KIMI_TOKENIZER to a folder that has it."
        ) from error


@cache
def load_vocabulary(source: str, family: Family) -> Vocabulary:
    try:
        vocabulary = (family.own_vocabulary or KimiVocabulary)(source)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"the tokenizer files in {source} are damaged: {error!r}") from error
    format = family.format
    needed = {format.split(marker)[0] for edges in format.regular.values() for marker in edges}
    if family.thinks == "never":
        needed -= {formats.THINK, formats.THINK_END}
    if missing := sorted((needed | set(format.stop_tokens)) - vocabulary.control.keys()):
        raise ConfigError(
            f"the tokenizer {source} does not suit the family {family.name}: it has no {missing[0]}"
        )
    return vocabulary
