"""Under torchrun: a socket from rank 0 to each other rank, found through torchrun's store."""

import contextlib
import hmac
import os
import secrets
import socket
from typing import TYPE_CHECKING

from ...errors import StartupError
from ...machine.ranks import RankInfo

if TYPE_CHECKING:
    from .collectives import Store

_ARRIVAL_SECONDS = 1800  # another host may still be downloading the model
_GREETING_SECONDS = 10
_RANK_BYTES = 4
# A host that loses power closes nothing. These notice in about 20 s, whether or not data is waiting.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}


def accept_followers(store: "Store", info: RankInfo) -> list[socket.socket]:
    """In order of rank. The port is open only until all have come."""
    token = secrets.token_hex(16).encode()
    links: dict[int, socket.socket] = {}
    with _listen(_leader_host(info)) as listener:
        listener.settimeout(_ARRIVAL_SECONDS)
        store.set("link", f"{listener.getsockname()[1]} {token.decode()}")
        while missing := [rank for rank in range(1, info.ranks) if rank not in links]:
            try:
                link, _ = listener.accept()
            except TimeoutError:
                raise StartupError(f"ranks {missing} did not start within {_ARRIVAL_SECONDS} s") from None
            if (rank := _greeting(link, token)) in missing:
                links[rank] = _tuned(link)
            else:
                link.close()
    return [links[rank] for rank in range(1, info.ranks)]


def reach_leader(store: "Store", info: RankInfo) -> socket.socket:
    host = _leader_host(info)
    port, token = store.get("link").split()
    try:
        link = socket.create_connection((host, int(port)), _GREETING_SECONDS)
        link.sendall(token + info.rank.to_bytes(_RANK_BYTES, "big"))
    except OSError as error:
        raise StartupError(f"cannot reach rank 0 at {host}, port {int(port)} ({error}); check the firewall") from None
    return _tuned(link)


def _leader_host(info: RankInfo) -> str:
    return "127.0.0.1" if info.local_ranks == info.ranks else os.environ["MASTER_ADDR"]


def _listen(host: str) -> socket.socket:
    """A host's own name often resolves to loopback there, so any name but loopback's means every interface."""
    if host in ("127.0.0.1", "localhost"):
        return socket.create_server(("127.0.0.1", 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _greeting(link: socket.socket, token: bytes) -> int:
    """The caller's rank, or 0 for a stranger."""
    link.settimeout(_GREETING_SECONDS)
    with contextlib.suppress(OSError), link.makefile("rb") as stream:
        said = stream.read(len(token) + _RANK_BYTES)
        if hmac.compare_digest(said[:-_RANK_BYTES], token):
            return int.from_bytes(said[-_RANK_BYTES:], "big")
    return 0


def _tuned(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return link
