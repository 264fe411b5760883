"""A follower that rank 0 has started on its own host. Its link is an inherited socket, and its orders are on stdin."""

import logging
import pickle
import socket
import sys

from .follower import Follower


def main() -> None:
    follower = Follower(socket.socket(fileno=int(sys.argv[1])))
    kind, options, config, rank = pickle.load(sys.stdin.buffer)
    logging.basicConfig(level=logging.WARNING, format=f"%(asctime)s %(levelname)s rank {rank.rank}: %(message)s")
    follower.run(kind(options), config, rank)
