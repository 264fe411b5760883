"""Images on their way through a `Model`: the caches, the scheduler, and what is refused."""

import asyncio
import copy
import json
import shutil
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from slotserve.backends import LoadConfig
from slotserve.backends.model.vision.idefics import Idefics
from slotserve.backends.runtime import images as runtime
from slotserve.backends.runtime.plan import plan_model
from slotserve.sampling import InvalidParameterError
from slotserve.server import Model, ModelSettings
from slotserve.server.service import image_encoding, image_prompts, pools
from slotserve.server.service.admission import OverloadedError
from slotserve.server.service.images import decoding
from slotserve.server.text.chat import Conversation
from slotserve.server.text.image_marks import image_mark
from tests.support.engines import cpu, running_engine
from tests.support.image_files import asking, data_url, saved
from tests.support.vision import answer, assert_sees_as_transformers, picture, request_of, save_tiny_vision

pytestmark = pytest.mark.slow

CAT, DOG = picture(0, 70, 50), picture(1, 70, 50)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    return folder, save_tiny_vision(folder, "idefics3")


@asynccontextmanager
async def loaded(folder, **settings):
    """The model, and a list that gets each view that is encoded."""
    backend, encoded = cpu(), []
    encode = backend.encode_image
    backend.encode_image = lambda pixels: encoded.append(pixels) or encode(pixels)
    async with Model(
        ModelSettings(model=folder, **{"kv_cache_tokens": 2048, "threads": 1, **settings}), backend=backend
    ) as model:
        yield model, encoded


async def test_pictures_share_blocks_and_embeddings_only_with_themselves(tiny):
    async with loaded(tiny[0]) as (model, encoded):
        (first, about_cat), (_, twin) = await asyncio.gather(*(answer(model, [CAT, "What is it?"]) for _ in range(2)))
        views = len(encoded)
        assert (views, twin) == (10, about_cat)

        usage, _ = await answer(model, [CAT.copy(), "And its colour?"])
        assert usage.cached_tokens >= 128
        usage, _ = await answer(model, ["Another beginning: ", CAT])
        assert (usage.cached_tokens, len(encoded)) == (0, views)

        nearly = CAT.copy()
        nearly.putpixel((69, 49), (1, 2, 3))
        for other, fields in ((DOG, {}), (nearly, {}), (CAT, {"cache_salt": "theirs"})):
            usage, _ = await answer(model, [other, "What is it?"], **fields)
            assert (usage.prompt_tokens, usage.cached_tokens) == (first.prompt_tokens, 0)
        assert len(encoded) == 4 * views

        (same_tokens,) = await model.tokenize(request_of([CAT, "What is it?"]))
        assert (await model.generate(list(same_tokens), max_tokens=1)).usage.cached_tokens == 0


async def test_the_cache_of_embeddings_is_bounded(tiny, monkeypatch):
    monkeypatch.setattr(image_encoding, "CACHE_BYTES", 10 * 16 * 72 * 4)
    async with loaded(tiny[0]) as (model, encoded):
        replies = [(await answer(model, [image]))[1] for image in (CAT, CAT, DOG, CAT)]
        assert len(encoded) == 3 * 10
        assert replies[0] == replies[1] == replies[3] != replies[2]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
async def test_bits_do_not_depend_on_batches_chunks_hits_or_preemption(tmp_path, family):
    save_tiny_vision(tmp_path, family)
    prompts = [["Look at this, and tell me: ", CAT, " or ", DOG], [DOG, "Again, again, again"], ["Only text. " * 6]]
    sampling = {"temperature": 1, "seed": 1, "max_tokens": 60}
    alone = []
    async with loaded(tmp_path, max_num_batched_tokens=512, speculative="off") as (model, _):
        for number, parts in enumerate(prompts):
            alone.append((await answer(model, parts, n=2, sampling=sampling, cache_salt=str(number)))[1])
    async with loaded(tmp_path, max_num_batched_tokens=11, kv_cache_tokens=320) as (model, _):
        for _ in range(2):
            together = await asyncio.gather(*(answer(model, parts, n=2, sampling=sampling) for parts in prompts))
            assert [choices for _, choices in together] == alone
        assert model.engine.scheduler.preemptions


async def test_nothing_is_drafted_in_a_step_that_an_image_takes_past_its_budget(tmp_path):
    save_tiny_vision(tmp_path, "gemma3")
    replies = []
    for speculative in ("off", f"draft:{tmp_path}"):
        async with (
            loaded(tmp_path, max_num_batched_tokens=11, speculative=speculative) as (model, _),
            model.stream("Go on", max_tokens=400, ignore_eos=True, temperature=0) as deltas,
        ):
            texts = [(await anext(deltas)).text]
            _, about_cat = await answer(model, [CAT])
            replies.append((about_cat, "".join(texts + [delta.text async for delta in deltas])))
    assert replies[0] == replies[1]


async def test_a_small_file_of_many_pixels_is_not_prepared_among_short_requests(tiny, monkeypatch):
    threads = []

    def noting(work):
        return lambda *given: threads.append(threading.current_thread().name) or work(*given)

    monkeypatch.setattr(pools, "SHORT_BYTES", 5000)
    monkeypatch.setattr(Idefics, "views", noting(Idefics.views))
    async with loaded(tiny[0]) as (model, _):
        await model.generate(asking(data_url(saved(picture(0, 1, 1)))), max_tokens=1)  # which grows to ten tiles
        monkeypatch.setattr(image_prompts, "_digest", noting(image_prompts._digest))
        await model.generate(asking(data_url(saved(Image.new("1", (1000, 1000))))), max_tokens=1)
    assert len(threads) == 3
    assert not [name for name in threads if "short" in name]


async def test_steps_run_between_the_slices_of_a_tower(tiny, monkeypatch):
    monkeypatch.setattr(runtime, "SLICE_SECONDS", 0)
    async with loaded(tiny[0], speculative="off") as (model, _):
        endless = model.stream("Go on", max_tokens=900, ignore_eos=True, temperature=0)
        async with endless as deltas:
            await anext(deltas)
            before = model.engine.stats.steps
            await model._backend.encode_image(np.asarray(picture(0, 32, 32)))
            assert model.engine.stats.steps - before >= 3


async def test_images_anywhere_in_a_conversation(tiny):
    async with loaded(tiny[0]) as (model, _):
        # The template takes no parts in a tool's result.
        turns = [{"role": "user", "content": f"a{image_mark(1)}"}, {"role": "tool", "content": f"@{image_mark(0)}c"}]
        request = replace(request_of([CAT, picture(2, 8, 80)]), inputs=[Conversation(messages=turns)])
        (tokens,) = await model.tokenize(request)
        before, after = (await model.detokenize(list(tokens))).split("@")
        assert (before.count("<image>"), after.count("<image>")) == (4 * 16, 10 * 16)

        (tokens,) = await model.tokenize(request_of(["<image>", CAT, "<ima", "ge>"]))
        assert tokens.count(model.text.tokenizer.inner.token_to_id("<image>")) == 10 * 16
        _, beams = await answer(model, [CAT], n=2, length_penalty=1.0)
        assert beams != (await answer(model, [DOG], n=2, length_penalty=1.0))[1]


async def test_what_is_refused(tiny, monkeypatch):
    settings = {"limit_mm_per_prompt": {"image": 2}, "max_model_len": 300, "allow_control_markers": True}
    async with loaded(tiny[0], **settings) as (model, encoded):
        for parts, fields, problem in (
            ([CAT] * 3, {}, "3 images, over the limit of 2"),
            ([CAT, DOG], {}, "300"),
            (["<image>", CAT], {}, "has <image> in its text"),
            ([CAT], {"truncate": 20}, "cannot be truncated"),
            ([CAT.convert("L")], {}, "image 1, of 70 x 50"),
        ):
            with pytest.raises(InvalidParameterError, match=problem):
                await answer(model, parts, **fields)
        assert not encoded

        monkeypatch.setattr(image_encoding, "MAX_WAITING_PIXELS", 5000)
        waiting = await model.admit(request_of([CAT]))
        with pytest.raises(OverloadedError, match="pixels"):
            await answer(model, [DOG])
        monkeypatch.delattr(decoding, "decode")  # a client that tries again and again is to cost little
        with pytest.raises(OverloadedError, match="pixels"):
            await model.generate(asking(data_url(saved(DOG))), max_tokens=1)
        async with model.run(waiting):
            await answer(model, [DOG])


async def test_aborted_requests_give_their_turns_back(tiny):
    async with loaded(tiny[0]) as (model, encoded):
        for seed in range(image_encoding.MAX_AHEAD + 1):
            before, task = len(encoded), asyncio.create_task(answer(model, [picture(seed, 40, 40)]))
            while len(encoded) == before:  # noqa: ASYNC110
                await asyncio.sleep(0)
            task.cancel()
        await assert_sees_as_transformers(model, tiny[1], [CAT])


@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        ({"language_model_only": True}, {}, "--language-model-only"),
        ({"limit_mm_per_prompt": '{"image": 0}'}, {}, "--limit-mm-per-prompt"),
        ({}, {"num_hidden_layers": 3}, "cannot be read"),
        ({}, {"image_size": 64}, "cannot be read"),
    ],
)
async def test_without_its_tower_a_model_serves_text(tiny, tmp_path, settings, change, reason):
    shutil.copytree(tiny[0], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["vision_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    async with loaded(tmp_path, **settings) as (model, _):
        assert model.max_images == 0
        with pytest.raises(InvalidParameterError, match=reason):
            await answer(model, [CAT])
        await assert_sees_as_transformers(model, tiny[1], ["Hello"])


async def test_a_template_that_takes_only_parts(tiny, tmp_path):
    (template := tmp_path / "parts.jinja").write_text(
        "{% for m in messages %}{% for part in m.content %}{{ part.text or '<image>' * (part.type == 'image') }}"
        "{% endfor %}|{% endfor %}"
    )
    async with loaded(tiny[0], chat_template=template) as (model, _):
        for parts, start in ((["Hello"], "Hello|"), (["Hello", CAT], "Hello<fake_token_around_image><row_1_col_1>")):
            (tokens,) = await model.tokenize(request_of(parts))
            assert (await model.detokenize(list(tokens))).startswith(start)


async def test_an_adapter_applies_beside_images(tiny, tmp_path):
    import peft

    settings = peft.LoraConfig(r=4, target_modules=r".*text_model.*[qv]_proj", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(tiny[1].model), settings).eval().requires_grad_(False)
    adapted.save_pretrained(tmp_path)
    async with loaded(tiny[0], lora_modules=[f"a={tmp_path}"]) as (model, _):
        await asyncio.gather(
            assert_sees_as_transformers(model, tiny[1]._replace(model=adapted), [CAT], adapter="a"),
            assert_sees_as_transformers(model, tiny[1], [CAT]),
        )


@pytest.mark.parametrize(("quantization", "is_rounded"), [("int8", True), ("int4", False)])
async def test_only_int8_rounds_the_tower(tiny, quantization, is_rounded):
    embeddings = []
    for setting in (None, quantization):
        async with running_engine(backend := cpu(), tiny[0], quantization=setting, threads=1, kv_cache_tokens=64):
            embeddings.append(await backend.encode_image(np.asarray(picture(0, 32, 32))))
    error = np.linalg.norm(embeddings[1] - embeddings[0]) / np.linalg.norm(embeddings[0])
    assert 0 < error < 0.05 if is_rounded else error == 0


@pytest.mark.parametrize("flag", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_split_model_takes_no_images(tiny, flag):
    config = LoadConfig(model=tiny[0], **{flag: 2})
    assert flag.replace("_", "-") in runtime.plan_vision(config, plan_model(config))
