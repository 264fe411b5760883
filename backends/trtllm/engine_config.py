"""What an engine was built for, from its config.json."""

from dataclasses import dataclass

from ..checkpoint import Fields


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    old_format: bool
    vocab_size: int
    dtype: str
    quantized: bool
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_beam_width: int
    tensor_parallel_size: int
    pipeline_parallel_size: int
    expert_parallel: bool
    ranks: int
    kv_cache: bool
    lora: bool
    stored_adapters: list[str]  # folders within the engine's
    medusa: bool
    speculative: bool


def is_engine(config: Fields) -> bool:
    return "build_config" in config or "builder_config" in config


def read_engine_config(config: Fields) -> EngineConfig:
    old = "build_config" not in config
    if old:
        model = build = config.section("builder_config")
        plugins = config.section("plugin_config")
        tensor = build.count("tensor_parallel", 1)
        pipeline = build.count("pipeline_parallel", 1)
        quantized = bool(build.get("quant_mode", int, 0))
    else:
        model = config.section("pretrained_config")
        build = config.section("build_config")
        plugins = build.section("plugin_config")
        tensor = model.section("mapping").count("tp_size", 1)
        pipeline = model.section("mapping").count("pp_size", 1)
        quantized = any(name in model.section("quantization") for name in ("quant_algo", "kv_cache_quant_algo"))
    if "max_seq_len" in build or "max_output_len" not in build:
        length = build.count("max_seq_len")
    else:
        length = build.count("max_input_len") + build.count("max_output_len")
    mapping = model.section("mapping")
    return EngineConfig(
        old_format=old,
        vocab_size=model.count("vocab_size"),
        dtype=model.get("precision" if old else "dtype", str),
        quantized=quantized,
        max_batch_size=build.count("max_batch_size"),
        max_input_len=min(_longest_input(build, plugins), length - 1),
        max_seq_len=length,
        max_beam_width=build.count("max_beam_width", 1),
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        expert_parallel=mapping.get("moe_ep_size", int, 1) > 1,
        ranks=tensor * pipeline * mapping.count("cp_size", 1),
        kv_cache=build.get("kv_cache_type", str, "").lower() != "disabled",
        lora=bool(plugins.get("lora_plugin", str | bool, False)),
        stored_adapters=build.section("lora_config").get("lora_dir", list[str], []),
        medusa="num_medusa_heads" in model,
        speculative=build.get("max_draft_len", int, 0) > 0,
    )


def _longest_input(build: Fields, plugins: Fields) -> int:
    # With packed input and fused attention the runtime disregards max_input_len, which is 1024 unless set.
    packed = plugins.flag("context_fmha") and plugins.flag("remove_input_padding")
    return build.count("max_num_tokens" if packed and "max_num_tokens" in build else "max_input_len")
