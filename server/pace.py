"""What workers with a target time between tokens tell a relay of their pace, and what it passes on to the others.

The names carry the format's version. To a reader of another version, nothing has been said.
"""

import base64
import re
from collections.abc import Iterable
from typing import Annotated

import msgspec

REPORT_HEADER = "X-Slotserve-Pace-1"  # of a response
OUTLOOK_KEY = "slotserve-pace-1"  # in a request's baggage, the one header that vllm-router passes on for every route

# A worker declines a relay's request with this. vllm-router hands it straight back, but counts it towards the worker's
# circuit breaker, and only an open breaker keeps `cache_aware` from choosing the same worker again.
DECLINED = 529

_OUTLOOK = re.compile(rf"(?:^|,)\s*{OUTLOOK_KEY}=([\w-]+)", re.ASCII)
_Name = Annotated[str, msgspec.Meta(max_length=16)]


class Report(msgspec.Struct, frozen=True, array_like=True):
    """What one more stream can expect of a worker."""

    worker: _Name  # drawn at its start
    model: _Name  # a digest of the name
    pace: float  # milliseconds for each token, a wait for a slot included
    idle_pace: float  # the same, if it had no other work
    can_meet_target: bool  # then
    backlog: int  # sequences beyond those that it can serve within the target, if it has had them for some time
    gain: float  # the tokens a second that the stream would add to its throughput

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def decode(header: str | None) -> "Report | None":
        try:
            return msgspec.json.decode(header.encode(), type=Report) if header else None
        except ValueError:
            return None


class Outlook(msgspec.Struct, frozen=True, array_like=True):
    """Where else a request could go. With no reports and no exploring, the worker that it reaches must take it."""

    reports: tuple[Report, ...] = ()
    explores: bool = False  # there may be workers that the relay has not heard from

    def as_baggage(self) -> str:
        return f"{OUTLOOK_KEY}={base64.urlsafe_b64encode(msgspec.json.encode(self)).decode().rstrip('=')}"

    @staticmethod
    def from_baggage(headers: Iterable[str]) -> "Outlook | None":
        """The last one counts, since a relay adds its own after whatever a client sent."""
        found = _OUTLOOK.findall(",".join(headers))
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(found[-1] + "=="), type=Outlook) if found else None
        except ValueError:
            return None
