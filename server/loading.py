"""From settings to a backend and what it is to load."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..backends import Backend, LoadConfig, registry
from ..backends.options import parse_options
from ..backends.worker import Worker
from ..sampling import LogitsProcessor
from .hub import resolve_model
from .settings import ModelSettings


def create_backend(settings: ModelSettings) -> tuple[str, Backend]:
    name, kind = registry.choose(settings.backend)
    return name, kind(parse_options(name, kind.Options, settings.backend_option, os.environ))


async def find_model(model: str) -> Path:
    worker = Worker()  # a download must not keep the process from exiting
    try:
        return await worker.run(lambda: resolve_model(model))
    finally:
        worker.stop()


async def load_config(settings: ModelSettings, folder: Path, processors: Sequence[LogitsProcessor] = ()) -> LoadConfig:
    return LoadConfig(
        model=folder,
        dtype=settings.dtype,
        threads=settings.threads,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        max_model_len=settings.max_model_len,
        kv_cache_tokens=settings.kv_cache_tokens,
        logits_processors=processors,
    )
