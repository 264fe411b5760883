"""From settings to a backend and what it is to load. Whatever can be refused is refused before weights are fetched."""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ...backends import Backend, LoadConfig, Speculation, StartupError, StepBackend, registry
from ...backends.checkpoint.adapters import check_adapter_config
from ...backends.checkpoint.gguf import is_gguf
from ...backends.machine.threads import Worker
from ...backends.model.families import read_architecture
from ...backends.registry import parse_options
from ...sampling import LogitsProcessor
from ..settings import LoadSettings, ModelSettings, VerifySettings
from ..text.model_text import ModelText
from .hub import Part, Source, find, names_gguf
from .hub.preview import check_gguf_header
from .options import implied_options

R = TypeVar("R")


def create_backend(settings: LoadSettings) -> tuple[str, Backend]:
    """The backend that the settings choose, with its options, and its name."""
    name, kind = registry.choose(settings.backend)
    flags = [*implied_options(settings, name, kind), *settings.backend_option]
    return name, kind(parse_options(name, kind.Options, flags, os.environ))


def refuse_unsupported(name: str, backend: Backend, config: LoadConfig) -> None:
    """Raise `StartupError` for a setting that the backend does not honour, or a GGUF that it does not read."""
    config.refuse_all_but(name, backend.honours)
    for model in (config.model, config.speculation and config.speculation.path):
        if model and not backend.reads_gguf and names_gguf(str(model)):
            raise StartupError(f"the {name} backend does not read GGUF files, and {model} is one")


async def locate(
    settings: ModelSettings, name: str, backend: Backend, processors: Sequence[LogitsProcessor] = ()
) -> tuple[LoadConfig, Path]:
    """Fetch what `serve` needs. Gives what the backend is to load, and the folder of the tokenizer and template."""
    if set(settings.names) & set(_adapter_names(settings)):
        raise StartupError("--lora-modules gives an adapter the base model's name")
    sources = _Sources(settings)
    # A tokenizer under the model's own name must come from the model's commit, so it is not looked up again.
    tokenizer = None if settings.tokenizer == settings.model else settings.tokenizer
    config = await sources.load_config(name, backend, processors, with_text=not tokenizer)
    text_folder = (await sources.add(tokenizer, Part.TEXT)).path if tokenizer else config.model
    await sources.complete(backend, config, lambda: ModelText(text_folder, chat_template=settings.chat_template))
    return config, text_folder


async def locate_to_verify(settings: VerifySettings, name: str, backend: Backend) -> tuple[LoadConfig, Path | None]:
    """Fetch what `verify` needs. Gives what the backend is to load, and the reference's folder if that is another."""
    sources = _Sources(settings)
    config = await sources.load_config(name, backend)
    reference = None
    if settings.reference_model and settings.reference_model != settings.model:
        reference = (await sources.add(settings.reference_model, Part.MODEL | Part.POOLING)).path
    # The reference knows only our own families, whatever the backend knows.
    await sources.complete(backend, config, lambda: read_architecture(reference or config.model))
    return config, reference


def follower_config(settings: LoadSettings, name: str, backend: Backend) -> LoadConfig:
    """Fetch what a rank other than 0 needs, and give what it is to load."""

    async def prepare() -> LoadConfig:
        sources = _Sources(settings)
        config = await sources.load_config(name, backend)
        await sources.complete(backend, config)
        return config

    return asyncio.run(prepare())


class _Sources:
    """The folders and repositories that the settings name. Until `complete`, only their small files are here."""

    def __init__(self, settings: LoadSettings) -> None:
        self._settings = settings
        self._found: list[Source] = []

    async def add(self, name: str, parts: Part, revision: str | None = None) -> Source:
        """Find a folder or repository, and fetch its small files."""
        source = await _off_loop(lambda: find(name, parts, revision))
        self._found.append(source)
        return source

    async def complete(self, backend: Backend, config: LoadConfig, check: Callable[[], object] = lambda: None) -> None:
        """Fetch the weights, once the backend and `check` have passed the small files."""
        for source in self._found:
            if is_gguf(source.path):  # it has no small files, and must be here for the checks below
                await _off_loop(source.require_files)
                await _off_loop(partial(check_gguf_header, source))
                await _off_loop(source.fetch_weights)
        # With nothing to fetch, loading makes the same checks just as soon.
        if await _off_loop(lambda: any(source.commit and source.copy.missing() for source in self._found)):
            await backend.check_config(config)
            if isinstance(backend, StepBackend):  # another runtime may need no safetensors, and take other adapters
                for source in self._found:
                    await _off_loop(source.require_files)
                for folder in config.adapters.values():
                    await _off_loop(partial(check_adapter_config, folder))
            await _off_loop(check)
        for source in self._found:
            await _off_loop(source.fetch_weights)

    async def load_config(
        self, name: str, backend: Backend, processors: Sequence[LogitsProcessor] = (), *, with_text: bool = False
    ) -> LoadConfig:
        """Refuse the settings that the backend does not honour, then find a folder for each name in the rest."""
        settings = self._settings
        config = _unresolved_config(settings, backend, processors)
        refuse_unsupported(name, backend, config)
        if settings.lora_dir is not None and not settings.lora_dir.is_dir():
            raise StartupError(f"--lora-dir {settings.lora_dir} is not a folder")

        parts = Part.MODEL if settings.task == "generate" else Part.MODEL | Part.POOLING
        model = await self.add(settings.model, parts | Part.TEXT if with_text else parts, settings.revision)
        speculation = config.speculation
        if speculation and (drafter := (settings.speculative or "").partition(":")[2]):
            source = await self.add(drafter, Part.MEDUSA if speculation.kind == "medusa" else Part.MODEL)
            speculation = replace(speculation, path=source.path)
        adapters = {
            adapter: (await self.add(path, Part.ADAPTER)).folder for adapter, path in _adapter_names(settings).items()
        }
        return replace(config, model=model.path, commit=model.commit, speculation=speculation, adapters=adapters)


def _unresolved_config(settings: LoadSettings, backend: Backend, processors: Sequence[LogitsProcessor]) -> LoadConfig:
    """The settings as a backend takes them, but with the operator's names still in place of folders."""
    host_gib = settings.kv_offloading_size if isinstance(settings, ModelSettings) else None
    return LoadConfig(
        model=Path(settings.model),
        task=settings.task,
        dtype=settings.dtype,
        quantization=settings.quantization,
        threads=settings.threads,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        max_model_len=settings.max_model_len,
        kv_cache_tokens=settings.kv_cache_tokens,
        host_cache_bytes=math.ceil((host_gib or 0) * 2**30),
        attention_window=settings.attention_window,
        sink_tokens=settings.sink_tokens,
        gpu_weights_percent=settings.gpu_weights_percent,
        speculation=_speculation(settings, backend.default_speculation),
        adapters={name: Path(path) for name, path in _adapter_names(settings).items()},
        dynamic_adapters=settings.lora_dir is not None,
        async_scheduling=settings.async_scheduling,
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        expert_parallel=settings.enable_expert_parallel,
        decode_context_parallel_size=settings.decode_context_parallel_size,
        cp_kv_cache_interleave_size=settings.cp_kv_cache_interleave_size,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        language_model_only=not settings.max_images and "language_model_only" in backend.honours,
        logits_processors=processors,
    )


def _speculation(settings: LoadSettings, default: Speculation | None) -> Speculation | None:
    max_draft = settings.max_draft_tokens
    if settings.speculative is None:
        return default and replace(default, max_draft=max_draft)
    kind, _, name = settings.speculative.partition(":")
    if kind == "medusa":
        return Speculation("medusa", Path(name), max_draft)
    if kind == "draft":
        return Speculation("draft", Path(name), max_draft)
    return Speculation("ngram", None, max_draft) if kind == "ngram" else None


def _adapter_names(settings: LoadSettings) -> dict[str, str]:
    adapters = dict(entry.split("=", 1) for entry in settings.lora_modules)
    if len(adapters) < len(settings.lora_modules):
        raise StartupError("--lora-modules gives one name twice")
    return adapters


async def _off_loop(function: Callable[[], R]) -> R:
    worker = Worker("slotserve-hub")  # a download must not keep the process from exiting
    try:
        return await worker.run(function)
    finally:
        worker.stop()
