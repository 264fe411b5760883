"""From settings to a backend and what it is to load. Whatever can be refused is refused before weights are fetched."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..backends import Backend, LoadConfig, Speculation, StartupError, StepBackend, registry
from ..backends.checkpoint.adapters import check_adapter_config
from ..backends.machine.threads import Worker
from ..backends.model.families import read_architecture
from ..backends.registry import parse_options
from ..sampling import LogitsProcessor
from .hub import Part, Source, find
from .settings import ModelSettings, ServeSettings, VerifySettings
from .text.model_text import ModelText

R = TypeVar("R")


def create_backend(settings: ModelSettings) -> tuple[str, Backend]:
    name, kind = registry.choose(settings.backend)
    return name, kind(parse_options(name, kind.Options, settings.backend_option, os.environ))


async def locate(
    settings: ServeSettings, backend: Backend, processors: Sequence[LogitsProcessor] = ()
) -> tuple[LoadConfig, Path]:
    """What the backend is to load, and the folder that holds the tokenizer and the template."""
    if (settings.served_model_name or settings.model) in _adapter_names(settings):
        raise StartupError("--lora-modules gives an adapter the base model's name")
    sources = _Sources(settings)
    tokenizer = None if settings.tokenizer == settings.model else settings.tokenizer  # one name, one commit
    config = await sources.load_config(backend, processors, with_text=not tokenizer)
    text_folder = (await sources.add(tokenizer, Part.TEXT)).folder if tokenizer else config.model
    await sources.complete(backend, config, lambda: ModelText(text_folder, chat_template=settings.chat_template))
    return config, text_folder


async def locate_to_verify(settings: VerifySettings, backend: Backend) -> tuple[LoadConfig, Path | None]:
    """What the backend is to load, and the reference's folder if that is another."""
    sources = _Sources(settings)
    config = await sources.load_config(backend)
    reference = None
    if settings.reference_model and settings.reference_model != settings.model:
        reference = (await sources.add(settings.reference_model, Part.MODEL | Part.POOLING)).folder
    # The reference knows only our own families, whatever the backend knows.
    await sources.complete(backend, config, lambda: read_architecture(reference or config.model))
    return config, reference


def follower_config(settings: ModelSettings, backend: Backend) -> LoadConfig:
    """What a rank other than 0 is to load."""

    async def prepare() -> LoadConfig:
        sources = _Sources(settings)
        config = await sources.load_config(backend)
        await sources.complete(backend, config)
        return config

    return asyncio.run(prepare())


class _Sources:
    """The folders and repositories that the settings name. Until `complete`, only their small files are here."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._found: list[Source] = []

    async def add(self, name: str, parts: Part, revision: str | None = None) -> Source:
        self._found.append(source := await _off_loop(lambda: find(name, parts, revision)))
        return source

    async def complete(self, backend: Backend, config: LoadConfig, check: Callable[[], object] = lambda: None) -> None:
        """Fetch the weights, once the backend and `check` have passed the small files."""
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
        self, backend: Backend, processors: Sequence[LogitsProcessor] = (), *, with_text: bool = False
    ) -> LoadConfig:
        settings = self._settings
        adapters = _adapter_names(settings)
        if settings.lora_dir is not None and not settings.lora_dir.is_dir():
            raise StartupError(f"--lora-dir {settings.lora_dir} is not a folder")
        parts = Part.MODEL if settings.task == "generate" else Part.MODEL | Part.POOLING
        model = await self.add(settings.model, parts | Part.TEXT if with_text else parts, settings.revision)
        return LoadConfig(
            model=model.folder,
            commit=model.commit,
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
            speculation=await self._speculation(backend),
            adapters={name: (await self.add(path, Part.ADAPTER)).folder for name, path in adapters.items()},
            dynamic_adapters=settings.lora_dir is not None,
            tensor_parallel_size=settings.tensor_parallel_size,
            pipeline_parallel_size=settings.pipeline_parallel_size,
            expert_parallel=settings.enable_expert_parallel,
            logits_processors=processors,
        )

    async def _speculation(self, backend: Backend) -> Speculation | None:
        asked, max_draft = self._settings.speculative, self._settings.max_draft_tokens
        if asked is None:
            return backend.default_speculation and replace(backend.default_speculation, max_draft=max_draft)
        kind, _, name = asked.partition(":")
        if kind == "medusa":
            return Speculation("medusa", (await self.add(name, Part.MEDUSA)).folder, max_draft)
        if kind == "draft":
            return Speculation("draft", (await self.add(name, Part.MODEL)).folder, max_draft)
        return Speculation("ngram", None, max_draft) if kind == "ngram" else None


def _adapter_names(settings: ModelSettings) -> dict[str, str]:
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
