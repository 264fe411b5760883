"""Says how far a slow load has come."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BEFORE_A_BAR = 1.0


def with_progress(layers: Sequence[T]) -> Iterator[T]:
    """The layers, one by one as they are loaded. A terminal gets a bar, and any other log a line now and then."""
    # tqdm draws nothing on a terminal that has no size, as a container's may not.
    if os.isatty(2) and all(os.get_terminal_size(2)) and logger.isEnabledFor(logging.INFO):
        from tqdm import tqdm

        yield from tqdm(layers, "loading weights", unit="layer", delay=_SECONDS_BEFORE_A_BAR, leave=False)
        return
    start = said = time.monotonic()
    for done, layer in enumerate(layers, 1):
        yield layer
        if (now := time.monotonic()) - said >= _SECONDS_BETWEEN_LINES:
            logger.info("loading weights: %d of %d layers in %.0f s", done, len(layers), now - start)
            said = now
