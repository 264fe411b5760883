"""From settings to a backend and what it is to load."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..backends import Backend, LoadConfig, Speculation, StartupError, registry
from ..backends.options import parse_options
from ..backends.worker import Worker
from ..sampling import LogitsProcessor
from .hub import resolve_model
from .settings import ModelSettings, ServeSettings


def create_backend(settings: ModelSettings) -> tuple[str, Backend]:
    name, kind = registry.choose(settings.backend)
    return name, kind(parse_options(name, kind.Options, settings.backend_option, os.environ))


async def find_model(model: str, *, text_only: bool = False) -> Path:
    worker = Worker()  # a download must not keep the process from exiting
    try:
        return await worker.run(lambda: resolve_model(model, text_only=text_only))
    finally:
        worker.stop()


async def locate(
    settings: ServeSettings, backend: Backend, processors: Sequence[LogitsProcessor] = ()
) -> tuple[LoadConfig, Path]:
    """What the backend is to load, and the folder that holds the tokenizer and the template."""
    folder = await find_model(settings.model)
    text_folder = await find_model(settings.tokenizer, text_only=True) if settings.tokenizer else folder
    config = await load_config(settings, folder, backend, processors)
    if (settings.served_model_name or settings.model) in config.adapters:
        raise StartupError("--lora-modules gives an adapter the base model's name")
    return config, text_folder


def follower_config(settings: ModelSettings, backend: Backend) -> LoadConfig:
    """What a rank other than 0 is to load."""
    return asyncio.run(load_config(settings, resolve_model(settings.model), backend))


async def load_config(
    settings: ModelSettings, folder: Path, backend: Backend, processors: Sequence[LogitsProcessor] = ()
) -> LoadConfig:
    adapters = dict(entry.split("=", 1) for entry in settings.lora_modules)
    if len(adapters) < len(settings.lora_modules):
        raise StartupError("--lora-modules gives one name twice")
    if settings.lora_dir is not None and not settings.lora_dir.is_dir():
        raise StartupError(f"--lora-dir {settings.lora_dir} is not a folder")
    return LoadConfig(
        model=folder,
        task=settings.task,
        dtype=settings.dtype,
        quantization=settings.quantization,
        threads=settings.threads,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        max_model_len=settings.max_model_len,
        kv_cache_tokens=settings.kv_cache_tokens,
        attention_window=settings.attention_window,
        sink_tokens=settings.sink_tokens,
        gpu_weights_percent=settings.gpu_weights_percent,
        speculation=await _speculation(settings, backend),
        adapters={name: await find_model(path) for name, path in adapters.items()},
        dynamic_adapters=settings.lora_dir is not None,
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        expert_parallel=settings.enable_expert_parallel,
        logits_processors=processors,
    )


async def _speculation(settings: ModelSettings, backend: Backend) -> Speculation | None:
    if settings.speculative is None:
        return backend.default_speculation and replace(backend.default_speculation, max_draft=settings.max_draft_tokens)
    kind, _, source = settings.speculative.partition(":")
    if kind == "off":
        return None
    path = await find_model(source) if source else None
    return Speculation(
        "ngram" if path is None else "medusa" if kind == "medusa" else "draft", path, settings.max_draft_tokens
    )
