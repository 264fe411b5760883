"""The models of one server. They load as one, share memory, and fail as one."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from ...backends import LoadConfig, StartupError
from ...backends.machine.budget import CacheBudget
from ..settings import ModelSettings
from .model import Model, UnknownModelError

logger = logging.getLogger(__name__)


class ModelGroup:
    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models

    @property
    def failure(self) -> str | None:
        failed = next((model for model in self.models if model.failure is not None), None)
        return self._about(failed, failed.failure) if failed else None

    def named(self, name: str | None, tasks: Sequence[str] = ()) -> Model:
        """The model that answers to `name`, its own or an adapter's. With no name, the first for one of `tasks`."""
        if not name:
            return next((model for task in tasks for model in self.models if model.task == task), self.models[0])
        if model := self.owner_of(name):
            return model
        served = ", ".join(repr(model.name) for model in self.models)
        raise UnknownModelError(f"the model {name[:200]!r} does not exist; this server has {served}")

    def owner_of(self, name: str) -> Model | None:
        return next((model for model in self.models if name in model.names or name in model.adapters.by_name), None)

    async def load(self) -> None:
        """Fetch all the models, and then load each. Call `close` afterwards, even if this fails."""
        if len(self.models) == 1:
            await self.models[0].load()
            return
        _check_together([model.settings for model in self.models])
        located = {}
        for model in self.models:
            with self._blaming(model):
                located[model] = await model.locate()
        # A cache of a set size comes off the top. The first model is last, and so has all that the others leave.
        order = sorted(self.models, key=lambda model: model.settings.kv_cache_tokens is not None)[::-1]
        budgets = {model.backend_name: CacheBudget([]) for model in order if model.shares_memory}
        for model in order:
            if model.shares_memory:
                budgets[model.backend_name].weights.append(_stored_bytes(located[model][0]))
                budgets[model.backend_name].host_cache_bytes += located[model][0].host_cache_bytes
            elif model.settings.kv_cache_tokens is None:
                logger.warning("%s", self._about(model, "its backend shares no memory budget; set kv-cache-tokens"))
        for model in order:
            config, text_folder = located[model]
            logger.info("loading %s", model.name)
            with self._blaming(model):
                await model.load((replace(config, cache_budget=budgets.get(model.backend_name)), text_folder))

    async def wait(self) -> None:
        """Wait until any model has stopped or failed."""
        waits = [asyncio.create_task(model.wait()) for model in self.models]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.gather(*waits, return_exceptions=True)

    async def stop(self) -> None:
        await asyncio.gather(*(model.stop() for model in self.models))

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            for model in self.models:
                stack.push_async_callback(model.close)

    def _about(self, model: Model, problem: object) -> str:
        return f"{model.name}: {problem}" if len(self.models) > 1 else str(problem)

    @contextmanager
    def _blaming(self, model: Model) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            raise StartupError(self._about(model, error)) from error


def _check_together(models: Sequence[ModelSettings]) -> None:
    names = Counter(name for model in models for name in model.names)
    names.update(adapter.partition("=")[0] for model in models for adapter in model.lora_modules)
    for name, count in names.items():
        if count > 1:
            raise StartupError(f"{count} models or adapters are called {name!r}; give each its own served-model-name")
    for setting in ("threads", "gpu_memory_utilization"):
        if len({getattr(model, setting) for model in models}) > 1:
            raise StartupError(f"the models share one --{setting.replace('_', '-')}; set it once, for all of them")
    if any(model.tensor_parallel_size * model.pipeline_parallel_size > 1 for model in models):
        raise StartupError("a model that is split across devices needs a server of its own")


def _stored_bytes(config: LoadConfig) -> int:
    """The size of the files that hold a model's weights, and any draft model's."""
    paths: list[Path] = [config.model]
    if config.speculation and config.speculation.path:
        paths.append(config.speculation.path)
    files = (file for path in paths for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
    return sum(file.stat().st_size for file in files)
