"""From a server's settings to its publisher."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...backends import StartupError
from ..service import Model
from ..settings import ServeSettings
from .config import read_config

if TYPE_CHECKING:
    from .publisher import Publisher

logger = logging.getLogger(__name__)


def open_publisher(settings: ServeSettings, models: Sequence[Model]) -> "Publisher | None":
    """Called before the models load, so that a refusal wastes no download."""
    if (config := read_config(settings.kv_events_config)) is None:
        return None
    if not any(model.settings.enable_prefix_caching for model in models):
        raise StartupError("--kv-events-config tells of the prefix cache, which --no-enable-prefix-caching turns off")
    if all(model.batches_for_itself for model in models):
        raise StartupError(f"the {models[0].backend_name} backend does not support --kv-events-config")
    try:
        from .publisher import Publisher
    except ImportError:
        raise StartupError("--kv-events-config needs `pip install 'slotserve[kv-events]'`") from None
    return Publisher(config, settings.host)


def publish_first(publisher: "Publisher", models: Sequence[Model]) -> None:
    """Routers know one model for each worker. That is the first with a prefix cache; one that generates wins."""
    caching = [model for model in models if _has_prefix_cache(model)]
    if not caching:
        raise StartupError("--kv-events-config tells of the server's prefix cache, and this model has none")
    model = min(caching, key=lambda model: model.task != "generate")
    publisher.start(model.name, model.engine, model.host_cache, model.adapters.by_name)
    logger.info("KV events of %s, with prompts' token ids and no key: %s", model.name, publisher.endpoint)


def _has_prefix_cache(model: Model) -> bool:
    limits = model.engine.limits
    return model.settings.enable_prefix_caching and bool(limits.cache_groups) and not limits.whole_prompts
