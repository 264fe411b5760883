"""`slotserve serve`, which sends itself the signal in $SIGNAL once a sequence has 80 tokens and $BEGUN exists."""

import asyncio
import os
import sys
import time
from pathlib import Path

from slotserve.server import Server, ServeSettings
from slotserve.server.flags import read_settings
from slotserve.server.logs import start_logging
from slotserve.server.serve import serve_until_signalled


def die(logits, draws):
    if draws.lengths.max() == 80:
        while not Path(os.environ["BEGUN"]).exists():  # a reply of which the client has nothing would start over
            time.sleep(0.01)
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    if draws.lengths.max() >= 80:
        time.sleep(0.1)  # so that the reply does not end before the signal is seen


if __name__ == "__main__":
    log = start_logging()
    settings = read_settings(ServeSettings, [*sys.argv[2:], "--speculative", "off"], {})
    asyncio.run(serve_until_signalled(Server(settings, logits_processors=[die])))
    log.flush()
