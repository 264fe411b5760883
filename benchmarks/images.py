"""Times a picture's first token on `cpu` beside transformers in float32, and a stream's gaps while it is encoded."""

import argparse
import asyncio
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image

from slotserve.server import Model, ModelSettings
from slotserve.server.service.hub import resolve_model
from slotserve.server.service.request import Request
from slotserve.server.text.chat import Conversation
from slotserve.server.text.image_marks import image_mark

QUESTION = "Describe this picture."


def noise(seed: int, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


async def first_token(model: Model, image: Image.Image, question: str = QUESTION) -> float:
    conversation = Conversation(messages=[{"role": "user", "content": image_mark(0) + question}])
    request = Request(inputs=[conversation], input_field="messages", images=[image], sampling={"max_tokens": 1})
    start = time.perf_counter()
    async with model.run(await model.admit(request)) as reply:
        await reply.whole()
    return time.perf_counter() - start


async def gaps_beside(model: Model, image: Image.Image) -> list[float]:
    """The seconds between a stream's chunks, until the picture's first token."""
    times = []
    async with model.stream("Once upon a time", max_tokens=4000, ignore_eos=True, temperature=1) as deltas:
        await anext(deltas)
        picture = asyncio.create_task(first_token(model, image))
        async for _ in deltas:
            times.append(time.perf_counter())
            if picture.done():
                break
    await picture
    return [later - earlier for earlier, later in itertools.pairwise(times)]


class Reference:
    def __init__(self, folder: Path, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self._processor = transformers.AutoProcessor.from_pretrained(folder)

    def first_token(self, image: Image.Image) -> float:
        start = time.perf_counter()
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        text = self._processor.apply_chat_template([message], add_generation_prompt=True)
        self._model.generate(**self._processor(text=text, images=[image], return_tensors="pt"), max_new_tokens=1)
        return time.perf_counter() - start


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 320), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2)
    flags = parser.parse_args()
    folder = resolve_model(flags.model)
    reference = Reference(folder, flags.threads)
    settings = {"model": str(folder), "backend": "cpu", "threads": flags.threads, "kv_cache_tokens": 8192}
    async with Model(ModelSettings(**settings)) as plain, Model(ModelSettings(**settings, quantization="int8")) as int8:
        models = {"default": plain, "int8": int8}
        seconds: dict[str, list[float]] = {name: [] for name in ("transformers", *models)}
        for seed in range(flags.repeats):  # each picture is new to the caches
            image = noise(seed, flags.size)
            seconds["transformers"].append(reference.first_token(image))
            for name, model in models.items():
                seconds[name].append(await first_token(model, image))
        for name, each in seconds.items():
            ratio = min(seconds["transformers"]) / min(each)
            print(f"{name}: {', '.join(f'{one:.2f}' for one in each)} s; {ratio:.2f}x", flush=True)
        print(f"a second question: {await first_token(plain, image, 'Is it red?'):.3f} s", flush=True)
        gaps = await gaps_beside(plain, noise(flags.repeats, flags.size))
        print(f"a stream's gaps meanwhile: median {statistics.median(gaps):.3f} s, longest {max(gaps):.3f} s")


if __name__ == "__main__":
    asyncio.run(main())
