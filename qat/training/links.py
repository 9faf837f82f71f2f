"""Connections on which processes wait for one another for as long as all of them live.

Rank 0 may work alone for hours, so no timeout suits these waits, and a process group has nothing
else by which to notice a machine that has gone. On a socket with TCP keepalive the two operating
systems vouch for their processes, however busy those are.
"""

import os
import pickle
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import connection
from typing import TypeVar, cast

import torch.distributed as dist

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_JOIN = 120
_SECONDS_TO_GREET = 10
_KEY_BYTES = 32
# A machine that answers nothing for two minutes is given up. Not every system has each option.
_KEEPALIVE = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 9,
    "TCP_USER_TIMEOUT": 120_000,
}


class Links:
    """A connection between rank 0 and each other process. All of them must make it together."""

    def __init__(self) -> None:
        self._is_first = dist.get_rank() == 0
        with _explaining_loss():
            if self._is_first:
                peers = _accept_others(dist.get_world_size() - 1)
            else:
                peers = [_connect_to_first()]
        self._connections = [_keep_alive(peer) for peer in peers]

    def broadcast(self, value: T) -> T:
        """Wait until every process has called this, and return the `value` of rank 0."""
        with _explaining_loss():
            if not self._is_first:
                (first,) = self._connections
                first.send_bytes(b"")
                return cast(T, pickle.loads(first.recv_bytes()))
            self._wait_for_others()
            # `Connection.send` would pass tensors through the shared memory of one machine.
            message = pickle.dumps(value)
            for other in self._connections:
                other.send_bytes(message)
            return value

    def _wait_for_others(self) -> None:
        """Watch all connections at once, so that a slow process does not hide a dead one."""
        arrived = 0
        while arrived < len(self._connections):
            for other in connection.wait(self._connections):
                cast(connection.Connection, other).recv_bytes()
                arrived += 1


def _accept_others(count: int) -> list[socket.socket]:
    """Listen until `count` processes have shown the key that the process group brings them."""
    host, key = _address_of_first(), secrets.token_bytes(_KEY_BYTES)
    if host == _LOOPBACK:
        server = socket.create_server((_LOOPBACK, 0), backlog=count)
    elif socket.has_dualstack_ipv6():
        server = socket.create_server(
            ("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=count
        )
    else:
        server = socket.create_server(("", 0), backlog=count)

    peers: list[socket.socket] = []
    with server:
        dist.broadcast_object_list([host, server.getsockname()[1], key])
        deadline = time.monotonic() + _SECONDS_TO_JOIN
        while len(peers) < count:
            server.settimeout(max(deadline - time.monotonic(), 1e-3))
            peer, _ = server.accept()
            if _shows_key(peer, key):
                peers.append(peer)
            else:
                peer.close()
    return peers


def _shows_key(peer: socket.socket, key: bytes) -> bool:
    peer.settimeout(_SECONDS_TO_GREET)
    with suppress(OSError), peer.makefile("rb", len(key)) as stream:
        return secrets.compare_digest(stream.read(len(key)), key)
    return False


def _connect_to_first() -> socket.socket:
    invitation: list[object] = [None, None, None]
    dist.broadcast_object_list(invitation)
    host, port, key = cast(tuple[str, int, bytes], invitation)
    peer = socket.create_connection((host, port), _SECONDS_TO_JOIN)
    peer.sendall(key)
    return peer


def _address_of_first() -> str:
    """Return the address by which the others reach rank 0: the one that launched them."""
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())
    if on_one_machine or host == "localhost":
        return _LOOPBACK
    return host


def _keep_alive(peer: socket.socket) -> connection.Connection:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection.Connection(peer.detach())


@contextmanager
def _explaining_loss() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        cause = str(error) or "its connection closed"
        raise ConnectionError(
            f"another process has ended or cannot be reached ({cause}); "
            "--resume goes on from the last checkpoint"
        ) from error
