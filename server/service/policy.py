"""What the operator's settings make of every request."""

import random
import secrets
from dataclasses import replace

from ...backends import Capability, Limits, StartupError
from ..settings import ModelSettings
from .request import Request


class RequestPolicy:
    def __init__(self, settings: ModelSettings, limits: Limits, backend: str) -> None:
        """Raises `StartupError` if the backend lacks what a setting rests on."""
        self._settings = settings
        self._seeds = None
        if settings.seed is not None and Capability.POOLING not in limits.capabilities:
            if Capability.SEED not in limits.capabilities:
                raise StartupError(f"the {backend} backend does not support --seed")
            self._seeds = random.Random(settings.seed)
        if not settings.enable_prefix_caching and Capability.CACHE_SALT not in limits.capabilities:
            raise StartupError(f"the {backend} backend does not support --no-enable-prefix-caching; see its options")

    def applied(self, request: Request) -> Request:
        if self._settings.clamp_max_tokens:
            request = replace(request, clamps_max_tokens=True)
        if not self._settings.enable_prefix_caching:  # its own choices and beams still share their prompt
            request = replace(request, cache_salt=secrets.token_hex(16))
        if self._seeds and request.sampling.get("seed") is None:
            request = replace(request, sampling={**request.sampling, "seed": self._seeds.getrandbits(63)})
        return request
