"""Loopback ports for the tests that cannot use port 0."""

import itertools
import os
import socket
from contextlib import suppress

# Below those that the kernel gives to port 0 and to clients, and apart from those of pytest's other processes.
_candidates = itertools.count(10_000 + os.getpid() % 100 * 200)


def free_port():
    """A new one each time, which stays free while its server starts or restarts."""
    while True:
        port = next(_candidates)
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
            return port
