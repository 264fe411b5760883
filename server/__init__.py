"""The command line, the HTTP API, text handling and the engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .settings import ModelSettings, ServeSettings

if TYPE_CHECKING:
    from .llm import LLM
    from .serve import Server
    from .service import Model

__all__ = ["LLM", "Model", "ModelSettings", "ServeSettings", "Server"]

# Imported on first use, so that `slotserve --help` loads none, and a program that wants a Model loads no HTTP.
_LAZY = {"LLM": ".llm", "Model": ".service", "Server": ".serve"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(name)
    return getattr(import_module(_LAZY[name], __name__), name)
