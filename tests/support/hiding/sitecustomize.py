"""Makes these packages look absent. Python runs this at start-up in each process that a quick test starts."""

import sys

HIDDEN = (
    "compressed_tensors",
    "opentelemetry.exporter",
    "opentelemetry.sdk",
    "paddle",
    "peft",
    "playwright",
    "scipy",
    "sentence_transformers",
    "tensorrt_llm",
    "torch",
    "torch_npu",
    "transformers",
    "triton",
    "vllm_router",
)

sys.modules.update(dict.fromkeys(HIDDEN))
