"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on, holding back only what could still turn out to begin one of `stops`."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._matched = [0] * len(stops)  # how much of each stop the held text ends with
        self.found: str | None = None

    def push(self, text: str) -> str:
        """Take more text, and give what is safe to show. Once a stop is `found`, `flush` gives the text after it."""
        held = len(self._held)
        text = self._held + text
        matches = []
        for index, stop in enumerate(self._stops):
            earliest = held - self._matched[index]
            if (start := text.find(stop, earliest)) >= 0:
                matches.append((start + len(stop), start, stop))
            self._matched[index] = len(text) - unfinished_start(text, stop, earliest)
        if matches:
            # The stop that is completed first wins, so the result does not depend on how the text was cut into tokens.
            end, start, self.found = min(matches)
            self._held = text[end:]
            return text[:start]
        safe = len(text) - max(self._matched, default=0)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text = self._held
        self._held = ""
        self._matched = [0] * len(self._stops)
        return text


def unfinished_start(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, earliest))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
