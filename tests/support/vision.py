"""Tiny random vision models with their processors, saved by transformers, which is also their oracle."""

import asyncio
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from slotserve.server import Model, ModelSettings
from slotserve.server.service.request import Request
from slotserve.server.text.chat import Conversation
from slotserve.server.text.image_marks import image_mark

from .checkpoints import FAMILIES, SHAPE

_TOKENS = [
    *("<pad>", "<turn>", "<end>", "<image>", "<before>", "<after>", "<video>", "<audio>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
_IMAGE, _BEFORE, _AFTER, _VIDEO, _AUDIO = range(3, 8)
_VOCAB_SIZE = len(_TOKENS) + 256
# As many do, it takes no parts in a tool's result, and writes a message that begins with an image in its own way.
_TEMPLATE = """{% for m in messages %}<turn>{{ m.role }}
{%- if m.content is string or m.role == 'tool' %}{{ ': ' + m.content }}
{%- else %}{{ ':' if m.content[0].type == 'image' else ': ' }}
{%- for part in m.content %}{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}
{%- endif %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"""

_SIGLIP = {"hidden_size": 36, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 3}
_QWEN = {
    "hidden_size": 36,
    "intermediate_size": 44,
    "depth": 3,
    "num_heads": 3,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_interleaved": True}
_QWEN3 = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": {**_MROPE, "mrope_section": [4, 2, 2]}}
_QWEN3_5 = {"rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
TEXT_CONFIGS = {
    "idefics3": {"model_type": "llama"},
    "smolvlm": {"model_type": "llama"},
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": {**_QWEN3, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 28},
    "qwen3_5": FAMILIES["qwen3_5_text"] | _QWEN3_5,
    "qwen3_5_moe": FAMILIES["qwen3_5_moe_text"] | _QWEN3_5,
    "gemma3": FAMILIES["gemma3_text"],
    "gemma4": FAMILIES["gemma4_text"]
    | {"vocab_size_per_layer_input": _VOCAB_SIZE, "use_bidirectional_attention": "vision", "enable_moe_block": False},
}


class Oracle(NamedTuple):
    model: Any
    processor: Any

    def inputs(self, parts):
        """For one message of texts and images."""
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def greedy(self, parts, count):
        """The prompt's tokens, the reply's, and the logprobs of all tokens at each of those."""
        inputs = self.inputs(parts)
        settings = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        reply = self.model.generate(**inputs, max_new_tokens=count, **settings)
        prompt = inputs["input_ids"][0].tolist()
        rows = np.stack([logits[0].log_softmax(-1).numpy() for logits in reply.logits])
        return prompt, reply.sequences[0, len(prompt) :].tolist(), rows


def picture(seed, width, height):
    """Blotches of colour."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def request_of(parts, *, sampling=None, **fields):
    """One message of texts and images."""
    images = [part for part in parts if not isinstance(part, str)]
    marks = map(image_mark, range(len(images)))
    content = "".join(part if isinstance(part, str) else next(marks) for part in parts)
    sampling = {"max_tokens": 6, "temperature": 0, "logprobs": 3, "ignore_eos": True, **(sampling or {})}
    conversation = Conversation(messages=[{"role": "user", "content": content}])
    return Request(inputs=[conversation], input_field="messages", images=images, sampling=sampling, **fields)


async def answer(model, parts, *, adapter=None, **fields):
    """The usage, and for each choice its tokens with their logprobs."""
    async with model.run(await model.admit(request_of(parts, model=adapter, **fields))) as reply:
        choices = [[(token.id, token.logprobs) for token in choice.scored] for choice in await reply.whole()]
        return reply.usage, choices


async def assert_sees_as_transformers(model, oracle, parts, *, tolerance=5e-4, adapter=None):
    prompt, tokens, rows = oracle.greedy(parts, 6)
    usage, (choice,) = await answer(model, parts, adapter=adapter)
    assert usage.prompt_tokens == len(prompt)
    for (token, entry), expected, row in zip(choice, tokens, rows, strict=True):
        ids, logprobs = zip(*entry.top, strict=True)
        np.testing.assert_allclose(logprobs, row[list(ids)], atol=tolerance, rtol=0)
        if token != expected:
            assert row[expected] - row[token] < tolerance
            return
        if token in (_IMAGE, _VIDEO, _AUDIO):  # transformers reads these back as padding, though no picture is there
            return


async def assert_pictures_match(backend, folder, oracle, *, tolerance=5e-4, **settings):
    """Pictures of several shapes beside a text, in ragged chunks and mixed batches."""
    prompts = [
        ["Compare this picture, which is a wide one, ", picture(0, 131, 70), " with ", picture(1, 23, 61), " please."],
        [picture(2, 9, 9), picture(3, 150, 2), "And these?"],
        ["No picture at all."],
    ]
    settings = {"max_num_batched_tokens": 37, "kv_cache_tokens": 2048, "max_num_seqs": 4, **settings}
    async with Model(ModelSettings(model=folder, **settings), backend=backend) as model:
        await asyncio.gather(
            *(assert_sees_as_transformers(model, oracle, each, tolerance=tolerance) for each in prompts)
        )


def save_tiny_vision(folder, family, **text_config):
    """Returns its `Oracle`."""
    import torch
    import transformers

    torch.manual_seed(0)
    text = SHAPE | {"vocab_size": _VOCAB_SIZE, "max_position_embeddings": 1024, "pad_token_id": 0}
    text |= TEXT_CONFIGS[family] | text_config
    make = _idefics if family in ("idefics3", "smolvlm") else _qwen if family.startswith("qwen") else _gemma
    settings, processor = make(family, text["hidden_size"])
    config = transformers.AutoConfig.for_model(family, text_config=deepcopy(text), **deepcopy(settings))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.requires_grad_(False)
    for name, weight in model.state_dict().items():
        noise = torch.randn_like(weight) * (0.15 if weight.ndim > 1 else 0.2)
        weight.copy_(weight + noise if "norm" in name or name.endswith(("scalar", "std_scale")) else noise)
        if name.endswith(("_min", "_max")):  # near enough to clip some values
            weight += 1.5 if name.endswith("_max") else -1.5
        if name.endswith("k_norm.weight") and family == "gemma4":  # which is left to scale the scores
            weight *= 0.3
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Oracle(model, processor)


def _tokenizer(**named):
    import tokenizers
    import transformers

    vocabulary = [*_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: id_ for id_, token in enumerate(vocabulary)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(_TOKENS)
    named = {"image_token": "<image>", "video_token": "<video>", **named}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", extra_special_tokens=named)


def _template(placeholder):
    return _TEMPLATE.replace("PLACEHOLDER", placeholder)


def _processor(kind, images, tokenizer, placeholder, **settings):
    """transformers' processor, without the parts for video and sound, which need further packages."""
    import inspect
    from unittest.mock import patch

    absent = {
        name: None for name in ("video_processor", "feature_extractor") if name in inspect.signature(kind).parameters
    }
    with patch.object(kind, "check_argument_for_proper_class"):
        processor = kind(
            image_processor=images, tokenizer=tokenizer, chat_template=_template(placeholder), **absent, **settings
        )

    def save(folder):
        tokenizer.chat_template = _template(placeholder)
        tokenizer.save_pretrained(folder)
        images.save_pretrained(folder)

    processor.save_pretrained = save
    return processor


def _idefics(family, features):
    import transformers

    sizes = {"size": {"longest_edge": 80}, "max_image_size": {"longest_edge": 32}}
    kind = transformers.Idefics3ImageProcessorPil if family == "idefics3" else transformers.SmolVLMImageProcessorPil
    processor = _processor(transformers.Idefics3Processor, kind(**sizes), _tokenizer(), "<image>", image_seq_len=16)
    vision = {**_SIGLIP, "image_size": 32, "patch_size": 4}
    return {"vision_config": vision, "image_token_id": _IMAGE, "scale_factor": 2, "pad_token_id": 0}, processor


def _qwen(family, features):
    import transformers

    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 6000})
    tokenizer = _tokenizer(vision_start_token="<before>", vision_end_token="<after>")
    vision = {**_QWEN, "out_hidden_size": features} | ({"deepstack_visual_indexes": [0, 1]} if "vl" in family else {})
    ids = {
        "image_token_id": _IMAGE,
        "video_token_id": _VIDEO,
        "vision_start_token_id": _BEFORE,
        "vision_end_token_id": _AFTER,
    }
    processor = _processor(transformers.Qwen3VLProcessor, images, tokenizer, "<before><image><after>")
    return {"vision_config": vision, **ids}, processor


def _gemma(family, features):
    import transformers

    tokenizer = _tokenizer(
        boi_token="<before>", eoi_token="<after>", audio_token="<audio>", boa_token="<audio>", eoa_token="<audio>"
    )
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 72, "width": 72})
        processor = _processor(transformers.Gemma3Processor, images, tokenizer, "<before>", image_seq_length=36)
        ids = {"image_token_index": _IMAGE, "boi_token_index": _BEFORE, "eoi_token_index": _AFTER}
        return {
            "vision_config": {**_SIGLIP, "image_size": 72, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            **ids,
        }, processor
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    vision = {**_SIGLIP, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12, "patch_size": 4}
    vision |= {"position_embedding_size": 210, "use_clipped_linears": True, "standardize": True}
    ids = {
        "image_token_id": _IMAGE,
        "boi_token_id": _BEFORE,
        "eoi_token_id": _AFTER,
        "video_token_id": _VIDEO,
        "audio_token_id": _AUDIO,
    }
    return {"vision_config": vision, **ids}, _processor(transformers.Gemma4Processor, images, tokenizer, "<image>")
