"""HTTP as plain bytes, for clients that must be cheap or must misbehave."""

import http.client
import io
import json
import urllib.request
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"


def post(body: dict[str, Any] | bytes, path: str = CHAT) -> bytes:
    """A request after whose reply the server closes the connection."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


@dataclass(frozen=True)
class Streamed:
    text: str
    tokens: int
    chunks: int
    finish_reason: str | None


class Response:
    """Raises `http.client.HTTPException` if the reply is cut short."""

    def __init__(self, received: bytes) -> None:
        self._received = received
        parsed = http.client.HTTPResponse(self)  # type: ignore[arg-type]
        parsed.begin()
        self.status, self.headers, self.body = parsed.status, parsed.headers, parsed.read()

    def makefile(self, _mode: str) -> io.BytesIO:
        """All that `HTTPResponse` asks of a socket."""
        return io.BytesIO(self._received)

    def streamed(self) -> Streamed:
        """The reply to a chat request with `stream` and `include_usage`."""
        if self.status != 200 or not self.body.endswith(b"\n\ndata: [DONE]\n\n"):
            raise ValueError(f"status {self.status}, and the reply ends with {self.body[-200:]!r}")
        events = self.body.split(b"\n\n")[:-2]
        *chunks, totals = (json.loads(event.removeprefix(b"data: ")) for event in events if not event.startswith(b":"))
        choices = [chunk["choices"][0] for chunk in chunks]
        text = "".join(choice["delta"].get("content", "") for choice in choices)
        return Streamed(text, totals["usage"]["completion_tokens"], len(chunks), choices[-1]["finish_reason"])


def scrape(url: str) -> dict[str, float]:
    """Each metric summed over its labels, and also as `name/reason` and `name/status`."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics", timeout=60) as response:
        text = response.read().decode()
    values: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            values[sample.name] += sample.value
            if detail := sample.labels.get("finished_reason") or sample.labels.get("status"):
                values[f"{sample.name}/{detail}"] += sample.value
    return dict(values)
