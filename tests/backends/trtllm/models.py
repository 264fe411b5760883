"""Models and files for the stand-in, which is imported afresh for each test and so keeps none."""

import copy
import json
import shutil
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


@lru_cache(maxsize=6)
def _load(folder, adapter):
    from transformers import AutoModelForCausalLM

    if adapter is None:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    model, weights = copy.deepcopy(_load(folder, None)), load_file(Path(adapter, "adapter_model.safetensors"))
    for name in (name for name in weights if "lora_A" in name):
        target = model.get_parameter(name.removeprefix("base_model.model.").replace("lora_A.", ""))
        target += weights[name.replace("lora_A", "lora_B")] @ weights[name]
    return model


def load_model(folder, adapter=None):
    return _load(str(folder), adapter and str(adapter))


forget_models = _load.cache_clear


def greedy(model, prompt, count, **options):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)[
        0, len(prompt) :
    ].tolist()


@lru_cache(maxsize=2)
def grammar_tokenizer(folder):
    from llguidance import LLTokenizer

    config = load_model(folder).config  # the vendor gives the model's size, and one end token
    return LLTokenizer(
        Path(folder, "tokenizer.json").read_text(), n_vocab=config.vocab_size, eos_token=config.eos_token_id
    )


def adapter_modules(folder):
    return {name.split(".")[-3] for name in load_file(Path(folder, "adapter_model.safetensors"))}


def save_adapter(folder, model, *, rank, modules):
    folder.mkdir()
    generator, weights = torch.Generator().manual_seed(rank), {}
    for name, layer in load_model(model).named_modules():
        if name.endswith(modules):
            rows, columns = layer.weight.shape
            for part, shape in {"A": (rank, columns), "B": (rows, rank)}.items():
                weights[f"base_model.model.{name}.lora_{part}.weight"] = torch.randn(shape, generator=generator) * 0.3
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": modules}))
    return folder


def save_engine(folder, model, *, mapping=(), plugins=(), pretrained=(), **build):
    """A folder laid out as trtllm-build leaves it, with the model's tokenizer files."""
    folder.mkdir()
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    mapping = {"tp_size": 1, "pp_size": 1, "cp_size": 1, "moe_ep_size": 1, **dict(mapping)}
    plugins = {"context_fmha": False, "remove_input_padding": True, "lora_plugin": None, **dict(plugins)}
    limits = {"max_batch_size": 4, "max_input_len": 300, "max_seq_len": 400, "max_num_tokens": 350, "max_beam_width": 2}
    config = {
        "version": "1.2.1",
        "pretrained_config": {
            "vocab_size": vocab_size,
            "dtype": "float32",
            "mapping": mapping,
            "quantization": {"quant_algo": None},
            **dict(pretrained),
        },
        "build_config": {**limits, "kv_cache_type": "PAGED", "max_draft_len": 0, "plugin_config": plugins, **build},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "rank0.engine").write_text(str(model))
    for file in model.glob("*token*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder
