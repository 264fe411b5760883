"""The command line, the HTTP API, text handling and the engine."""

from typing import TYPE_CHECKING, Any

from .settings import ServeSettings

if TYPE_CHECKING:
    from .serve import Server

__all__ = ["ServeSettings", "Server"]


def __getattr__(name: str) -> Any:
    if name != "Server":
        raise AttributeError(name)
    from .serve import Server  # late, so that `slotserve --help` does not load the whole server

    return Server
