"""All that the production code knows of the stand-in workers. With `worker: gpu`, it is inert."""

from array import array
from hashlib import blake2b
from zlib import crc32

from app.config.settings import Settings
from app.kimi.grammar.turn import Demands
from app.kimi.vocabulary import Vocabulary
from app.protocol.conversation import Request
from app.protocol.errors import invalid
from app.protocol.messages import Generation
from app.standin import WORKER_VARIABLE
from app.standin.engine_args import standin_engine_args
from app.standin.replay.improvise import improvise

__all__ = [
    "adapt_generation",
    "nixl_environment",
    "notice",
    "standin_engine_args",
    "time_speed",
    "worker_environment",
]

_NOTICES = {
    "cpu": "This is NOT Kimi: a small model runs on the CPU in its place.",
    "replay": "This is NOT Kimi: the replay worker plays scripted tokens, and runs no model.",
}


def notice(settings: Settings) -> str:
    return _NOTICES.get(settings.worker, "")


def worker_environment(settings: Settings) -> dict[str, str]:
    """The variables that select the stand-in platform in the actors of vLLM's Ray executor."""
    return {} if settings.worker == "gpu" else {WORKER_VARIABLE: settings.worker}


def nixl_environment(settings: Settings, host: str) -> dict[str, str]:
    """Without GPUs, NIXL moves the blocks over TCP. A cluster on loopback stays there."""
    if settings.worker == "gpu":
        return {}
    return {"UCX_TLS": "tcp,self"} | ({"UCX_NET_DEVICES": "lo"} if host.startswith("127.") else {})


def time_speed(settings: Settings) -> float:
    """How much faster than the clock the worker's time runs."""
    return settings.replay_speed if settings.worker == "replay" else 1.0


def adapt_generation(
    settings: Settings,
    vocabulary: Vocabulary,
    request: Request,
    demands: Demands,
    generation: Generation,
) -> None:
    """Gives the replay worker a script for each choice: the request's own, or an improvised one."""
    if settings.worker != "replay":
        if request.replay is not None:
            raise invalid("replay", "only a server with the replay worker takes this field")
        return
    if max(request.replay or (), default=0) >= len(vocabulary.pieces):
        raise invalid("replay.token_ids", "a token id is outside the vocabulary")
    for choice in generation.choices:
        if request.replay is None:
            seed = crc32(generation.prompt, (choice.seed or choice.index) % 2**32)
            script = improvise(
                settings.model_family, vocabulary, request.conversation, demands, seed
            )
        else:
            script = array("i", request.replay).tobytes()
        choice.worker_args = {"script": script}
    if generation.images:
        _replace_images_with_pads(generation, vocabulary.control["<|media_pad|>"])


def _replace_images_with_pads(generation: Generation, pad: int) -> None:
    """The replay worker has no vision encoder. The pads keep the prompt's length right, and the
    salt keeps different images apart in the prefix cache."""
    ids, start = array("i", generation.prompt), 0
    for count in generation.image_tokens:
        place = ids.index(pad, start)
        ids[place : place + 1] = array("i", [pad]) * count
        start = place + count
    generation.prompt = ids.tobytes()
    generation.salt += blake2b(b"".join(generation.images)).hexdigest()
    generation.images, generation.image_tokens = [], []
