"""Tiny quantized checkpoints, each with the weights that its format's own tools read from it."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from .checkpoints import edit_json, save_tiny

# Inputs are multiples of 32, as groups need, but of no more than that. A head's 24 rows straddle FP8's blocks.
SHAPE = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 8, "head_dim": 24}


class Saved(NamedTuple):
    folder: object
    weights: dict  # of the quantized modules, by the tensor's name, as the oracle decodes them
    plain: object  # the folder of the same model with those weights in float32

    def oracle(self):
        return AutoModelForCausalLM.from_pretrained(self.plain, dtype=torch.float32).requires_grad_(False)


def is_projection(name):
    return name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def save_quantized(folder, quantize, settings, *, family="llama", side_file=None, **shape):
    """`quantize(module, weight, bias)` gives a module's stored tensors and their decoded weight, or None to skip it."""
    plain, folder = folder / "plain", folder / "quantized"
    save_tiny(plain, family, **{**SHAPE, **shape})
    tensors = load_file(plain / "model.safetensors")
    stored, weights = dict(tensors), {}
    for name in filter(is_projection, sorted(tensors)):
        module = name.removesuffix(".weight")
        if result := quantize(module, tensors[name], tensors.get(f"{module}.bias")):
            del stored[name]
            stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in result[0].items()}
            weights[name] = result[1].contiguous()
    save_file({**tensors, **weights}, plain / "model.safetensors", {"format": "pt"})
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text((plain / "config.json").read_text())
    if side_file:
        (folder / side_file).write_text(json.dumps(settings))
    else:
        edit_json(folder / "config.json", quantization_config=settings)
    return Saved(folder, weights, plain)


def scheme(preset, **weights):
    """One of compressed-tensors' presets, with other settings for its weights."""
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    result = preset_name_to_scheme(preset, ["Linear"])
    result.weights = QuantizationArgs(**{**result.weights.model_dump(), **weights})
    result.format = infer_module_format(torch.nn.Linear, result)
    return result


def _compressor(scheme):
    from compressed_tensors.compressors import BaseCompressor

    return BaseCompressor.get_value_from_registry(scheme.format.value)


def compress(weight, scheme):
    """Rounds a matrix with compressed-tensors."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = scheme.weights
    outputs, inputs = weight.shape
    rows, columns = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
    padded = torch.nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale"))
    if args.strategy == "tensor":
        scale, zero = scale.reshape(1), zero.reshape(1)
    return _compressor(scheme).compress({**state, "weight_scale": scale, "weight_zero_point": zero}, scheme)


def decompress(stored, scheme):
    """As compressed-tensors reads it. Its FP4 readers round to bfloat16, so there its steps are taken in float32."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    state = _compressor(scheme).decompress(stored, scheme)
    if scheme.weights.strategy != "tensor_group":
        return state["weight"].float()
    codes = unpack_fp4_from_uint8(stored["weight_packed"], *state["weight"].shape, dtype=torch.float32)
    scales = stored["weight_scale"].float()
    exact = dequantize(codes, scales, args=scheme.weights, global_scale=stored["weight_global_scale"])
    assert torch.equal(exact.bfloat16(), state["weight"])
    return exact


def save_compressed(folder, schemes, **model):
    """`schemes` has one for each ending of a module's name. The first that fits is taken, and None leaves it plain."""

    def quantize(module, weight, bias):
        if chosen := next(each for ending, each in schemes.items() if module.endswith(ending)):
            stored = compress(weight, chosen)
            calibration = {"input_scale": torch.tensor([2.0**-5])} if chosen.input_activations else {}
            if calibration and not chosen.input_activations.symmetric:
                calibration["input_zero_point"] = torch.tensor([-7], dtype=torch.int8)
            return stored | calibration, decompress(stored, chosen)
        return None

    groups = {f"group_{i}": each.model_dump(mode="json") for i, each in enumerate(filter(None, schemes.values()))}
    return save_quantized(folder, quantize, {"quant_method": "compressed-tensors", "config_groups": groups}, **model)


def _random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def save_awq(folder, group_size=32, **model):
    from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter

    def quantize(module, weight, bias):
        outputs, inputs = weight.shape
        stored = {
            "qweight": _random_words(inputs, outputs // 8),
            "qzeros": _random_words(inputs // group_size, outputs // 8),
            "scales": (torch.rand(inputs // group_size, outputs) * 0.04).half(),
        }
        converted = AutoAWQConverter(group_size=group_size).process({f"m.{k}": v for k, v in stored.items()})
        converted = {name.removeprefix("m."): tensor for name, tensor in converted.items()}
        converted["weight_scale"] = converted["weight_scale"].float()
        return stored, decompress(converted, scheme("W4A16_ASYM", group_size=group_size))

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}
    return save_quantized(folder, quantize, settings, **model)


def save_gptq(folder, bits=4, group_size=32, *, desc_act=False, sym=False, checkpoint_format="gptq", **model):
    """Packed by compressed-tensors, whose words are GPTQ's. The weights follow from the integers that were packed."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    half = 2 ** (bits - 1)

    def quantize(module, weight, bias):
        outputs, inputs = weight.shape
        groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
        groups = groups[torch.randperm(inputs)] if desc_act else groups
        codes = torch.randint(2**bits, (inputs, outputs))
        scales = (torch.rand(int(groups.max()) + 1, outputs) * 0.3 / half).half()
        zeros = torch.full(scales.shape, half) if sym else torch.randint(2**bits, scales.shape)
        lowered = (zeros - int(checkpoint_format == "gptq")).unflatten(1, (-1, 32 // bits))
        stored = {
            "qweight": pack_to_int32((codes - half).to(torch.int8), bits, packed_dim=0),
            "qzeros": (lowered * 2 ** torch.arange(0, 32, bits)).sum(2).to(torch.int32),
            "scales": scales,
            "g_idx": groups.int(),
            "bias": torch.zeros(outputs).half() if bias is None else bias,  # as AutoGPTQ leaves it
        }
        return stored, ((codes - zeros[groups]) * scales.float()[groups]).T

    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": checkpoint_format}
    return save_quantized(folder, quantize, {"quant_method": "gptq", "sym": sym, **settings}, **model)


def save_fp8(folder, preset, scale_name, **weights):
    chosen = scheme(preset, **weights)

    def quantize(module, weight, bias):
        stored = compress(weight, chosen)
        scale = stored["weight_scale"].reshape(()) if preset == "FP8" else stored["weight_scale"]
        return {"weight": stored["weight"], scale_name: scale}, decompress(stored, chosen)

    return save_quantized(
        folder, quantize, {"quant_method": "fp8", "weight_block_size": chosen.weights.block_structure}
    )


def save_modelopt(folder):
    """NVFP4 in the MLPs and FP8 in attention, named only in the side file, and read by way of `ModelOptConverter`."""
    from compressed_tensors.entrypoints.convert.converters import ModelOptConverter

    layers = {}

    def quantize(module, weight, bias):
        algorithm = "NVFP4" if ".mlp." in module else "FP8"
        layers[module] = {"quant_algo": algorithm}
        stored = compress(weight, scheme(algorithm)) | {"input_scale": torch.ones(())}
        if algorithm == "NVFP4":
            stored["weight"] = stored.pop("weight_packed")
            # The converter inverts this, which is exact only for a power of two.
            stored["weight_scale_2"] = 2 ** -stored.pop("weight_global_scale").log2().round().reshape(())
        converter = ModelOptConverter(quant_algo=algorithm, targets=[module])
        converted = converter.process({f"{module}.{name}": tensor for name, tensor in stored.items()})
        converted = {name.removeprefix(f"{module}."): tensor for name, tensor in converted.items()}
        cache = {"k_scale": torch.ones(())} if module.endswith("k_proj") else {}
        return stored | cache, decompress(converted, scheme(algorithm))

    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    return save_quantized(folder, quantize, settings, side_file="hf_quant_config.json")


def save_modelslim(folder, float16=False, schemes=("W8A8", "W8A8_DYNAMIC"), **shape):
    """The `schemes` are for attention, where q, k and v have a bias, and for MLPs. By the formulas of its exporter."""
    description = {"model_quant_type": "W8A8", "lm_head.weight": "FLOAT"}
    biases = {}

    def quantize(module, weight, bias):
        scale = weight.abs().amax(1, keepdim=True) / 127
        codes = (weight / scale).round()
        stored = {"weight": codes.to(torch.int8)}
        description[f"{module}.weight"] = schemes[".mlp." in module]
        if ".mlp." in module:
            return stored | {"weight_scale": scale, "weight_offset": torch.zeros_like(scale)}, codes * scale
        input_scale, input_offset = torch.tensor([2.0**-5]), torch.tensor([-7.0])
        step = scale[:, 0] * input_scale
        steps = torch.zeros(len(codes)) if bias is None else (bias / step).round()
        if bias is not None:
            biases[f"{module}.bias"] = steps * step
        stored |= {
            "input_scale": input_scale,
            "input_offset": input_offset,
            "deq_scale": step.view(torch.int32).long() if float16 else step,
            "quant_bias": (steps - codes.sum(1) * input_offset).int(),
        }
        return stored, codes * scale

    saved = save_quantized(
        folder, quantize, description, family="qwen2", side_file="quant_model_description.json", **shape
    )
    plain, file = saved.plain / "model.safetensors", saved.folder / "model.safetensors"
    save_file(load_file(plain) | biases, plain, {"format": "pt"})
    stored = {name: tensor for name, tensor in load_file(file).items() if name not in biases}
    save_file(stored, saved.folder / "quant_model_weight_w8a8.safetensors")
    file.unlink()
    return saved


def save_mxfp4(folder):
    """gpt-oss's tensors of experts, in a family that has experts."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    count, inner, hidden = 3, 64, SHAPE["hidden_size"]
    torch.manual_seed(0)
    tensors, decoded = {}, {}
    for name, (outputs, inputs) in {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}.items():
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    decoded |= {"gate_proj": decoded["gate_up_proj"][:, ::2], "up_proj": decoded["gate_up_proj"][:, 1::2]}

    def quantize(module, weight, bias):
        *_, expert, name = module.split(".")
        return ({}, decoded[name][int(expert)].clone()) if ".experts." in module else None

    shape = {"num_experts": count, "num_experts_per_tok": 2, "moe_intermediate_size": inner, "num_hidden_layers": 1}
    saved = save_quantized(folder, quantize, {"quant_method": "mxfp4"}, family="qwen3_moe", **shape)
    file = saved.folder / "model.safetensors"
    save_file(load_file(file) | {f"model.layers.0.mlp.experts.{k}": v for k, v in tensors.items()}, file)
    return saved
