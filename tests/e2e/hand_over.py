"""Sends pickled generations down the GPU worker's code path to a real engine core, and prints what
vLLM made of each. It is a program, since vLLM chooses its platform once in a process."""

import asyncio
import json
import pickle
import sys

from app.engine.vllm.arguments import engine_config


async def main(settings, generations):
    config = engine_config(settings)
    from app.engine.vllm.client import Client, Sequence

    client, seen = Client(settings, config, lambda: None), []
    send = client._core.add_request_async

    async def note_and_send(request):
        features = request.mm_features
        seen.append({"ids": request.prompt_token_ids.tolist()})
        seen[-1]["places"] = [[f.mm_position.offset, f.mm_position.length] for f in features]
        seen[-1]["patches"] = [f.data and len(f.data["pixel_values"].data) for f in features]
        await send(request)

    client._core.add_request_async = note_and_send
    for generation in generations:
        ended = asyncio.Event()
        sequence = Sequence(0, lambda sequence, ended=ended: sequence.step.end and ended.set())
        await client.add(generation, sequence)
        await ended.wait()
        seen[-1] |= {"finish": sequence.step.finish, "cached": sequence.cached_tokens}
    client.shutdown()
    print("RESULT", json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(*pickle.load(sys.stdin.buffer)))
