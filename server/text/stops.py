from collections.abc import Sequence


class StopScanner:
    """Passes text on, holding back only what could still turn out to begin one of `stops`."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """What is now safe to show. Once a stop is `found`, `flush` gives the text after it."""
        text = self._held + text
        # The stop that is completed first wins, so the result does not depend on how the text was cut into tokens.
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start, self.found = min(matches)
            self._held = text[end:]
            return text[:start]
        safe = min((unfinished_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def unfinished_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
