"""Sends pickled generations down the GPU worker's code path to a real engine core, and prints what
vLLM made of each. It is a program, since vLLM chooses its platform once in a process."""

import asyncio
import json
import pickle
import sys
from unittest.mock import Mock

from app.engine.core import Sequence
from app.engine.vllm.arguments import engine_config


class Listener:
    def __init__(self):
        self.finish = asyncio.get_running_loop().create_future()
        self.interrupted = self.failed = lambda cause: self.finish.set_result(str(cause))

    def first_token(self, sequence, cached_tokens, waits):
        self.cached_tokens = cached_tokens

    def finished(self, sequence, reason):
        self.finish.set_result(reason)


async def main(settings, generations):
    config = engine_config(settings)
    from app.engine.vllm import images
    from app.engine.vllm.client import Client

    images.decode_image = decode = Mock(wraps=images.decode_image)

    client, seen = Client(settings, config), []
    await client.start()
    send = client._core.add_request_async

    async def note_and_send(request):
        features = request.mm_features
        seen.append({"ids": request.prompt_token_ids.tolist()})
        seen[-1]["places"] = [[f.mm_position.offset, f.mm_position.length] for f in features]
        seen[-1]["patches"] = [f.data and len(f.data["pixel_values"].data) for f in features]
        pixels = [f.data and int(f.data["pixel_values"].data.flatten()[0]) for f in features]
        grids = [f.data and f.data["grid_thws"].data.flatten().tolist() for f in features]
        seen[-1] |= {"grids": grids, "pixels": pixels, "decoded": decode.call_count}
        decode.reset_mock()
        await send(request)

    client._core.add_request_async = note_and_send
    for number, generation in enumerate(generations):
        if generation is generations[-1]:  # as if vLLM had evicted its images
            client._inputs.renderer.clear_mm_cache()
        listener = Listener()
        await client.add(generation, [Sequence(str(number), generation.choices[0], listener)], 0)
        finish = await listener.finish
        seen[-1] |= {"finish": finish, "cached": listener.cached_tokens}
    client.shutdown()
    print("RESULT", json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(*pickle.load(sys.stdin.buffer)))
