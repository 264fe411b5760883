"""The JSON of --kv-events-config."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from ...backends import StartupError

_Count = Annotated[int, msgspec.Meta(ge=1, le=10_000_000)]
_ENDPOINT = re.compile(r"tcp://(?P<host>\*|[\w.-]+|\[[\da-fA-F:.]+\]):(?P<port>\*|\d{1,5})|ipc://\S+", re.ASCII)


class EventsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """vLLM's fields, and `block_size`."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str | None = None  # port 5557 of the server's own host
    replay_endpoint: str | None = None
    topic: Annotated[str, msgspec.Meta(max_length=1024)] = ""
    buffer_steps: _Count = 10_000  # messages kept for replay
    hwm: _Count = 10_000  # messages that may wait for one subscriber
    max_queue_size: _Count = 100_000  # any bound holds, since a message is built only when it is sent
    block_size: _Count | None = None

    def __post_init__(self) -> None:
        self.topic.encode()  # JSON allows a lone surrogate
        for name in ("endpoint", "replay_endpoint"):
            if (endpoint := getattr(self, name)) is not None:
                match = _ENDPOINT.fullmatch(endpoint)
                if not match or int((match["port"] or "0").replace("*", "0")) > 65535:
                    raise ValueError(f"{name} must be tcp://HOST:PORT or ipc://PATH, and is {endpoint!r}")


def read_config(fields: Mapping[str, Any] | None) -> EventsConfig | None:
    """None if the fields turn no events on. Raises `StartupError`."""
    try:
        config = msgspec.convert(fields or {}, EventsConfig)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise StartupError(f"--kv-events-config: {error}") from None
    if fields and "enable_kv_cache_events" not in fields and config.publisher != "null":
        raise StartupError('--kv-events-config publishes nothing without "enable_kv_cache_events": true')
    return config if config.enable_kv_cache_events and config.publisher != "null" else None
