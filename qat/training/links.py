"""TCP connections on which processes wait for rank 0, with no time limit.

Rank 0 may work alone for hours, so no timeout suits these waits, and a process group has only its
timeout by which to notice a machine that has gone. On a socket with TCP keepalive the operating
system answers for its process, however busy that is, and a dead peer is noticed within minutes.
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

from qat.training.launcher import local_processes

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
        self._is_rank_zero = dist.get_rank() == 0
        with _explaining_lost_peer():
            if self._is_rank_zero:
                peers = _accept_others(dist.get_world_size() - 1)
            else:
                peers = [_connect_to_rank_zero()]
        self._connections = [_keep_alive(peer) for peer in peers]

    def broadcast(self, value: T) -> T:
        """Wait until every process has called this, and return the `value` of rank 0."""
        with _explaining_lost_peer():
            if not self._is_rank_zero:
                (rank_zero,) = self._connections
                rank_zero.send_bytes(b"")  # This tells it that we have arrived.
                return cast(T, pickle.loads(rank_zero.recv_bytes()))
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
    """On rank 0, invite the other `count` processes through the process group, and accept them.

    The invitation holds a random key, so that no stranger who finds the port is taken for a peer.
    """
    host = _address_of_rank_zero()
    key = secrets.token_bytes(_KEY_BYTES)
    peers: list[socket.socket] = []
    with _listen(host, backlog=count) as server:
        port = server.getsockname()[1]
        dist.broadcast_object_list([host, port, key])
        deadline = time.monotonic() + _SECONDS_TO_JOIN
        while len(peers) < count:
            server.settimeout(max(deadline - time.monotonic(), 1e-3))
            peer, _ = server.accept()
            if _shows_key(peer, key):
                peers.append(peer)
            else:
                peer.close()
    return peers


def _listen(host: str, backlog: int) -> socket.socket:
    """Listen on a free port: of the loopback if that is `host`, and else of every interface."""
    if host == _LOOPBACK:
        return socket.create_server((_LOOPBACK, 0), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog
        )
    return socket.create_server(("", 0), backlog=backlog)


def _shows_key(peer: socket.socket, key: bytes) -> bool:
    """Return whether the first bytes from `peer` come in time, and are `key`."""
    peer.settimeout(_SECONDS_TO_GREET)
    with suppress(OSError), peer.makefile("rb", len(key)) as stream:
        return secrets.compare_digest(stream.read(len(key)), key)
    return False


def _connect_to_rank_zero() -> socket.socket:
    """On any other rank, wait for the invitation of rank 0, and follow it."""
    invitation: list[object] = [None, None, None]
    dist.broadcast_object_list(invitation)
    host, port, key = cast(tuple[str, int, bytes], invitation)
    peer = socket.create_connection((host, port), _SECONDS_TO_JOIN)
    peer.sendall(key)
    return peer


def _address_of_rank_zero() -> str:
    """Return the address by which the others reach rank 0: the one that launched them."""
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    on_one_machine = local_processes() == dist.get_world_size()
    if on_one_machine or host == "localhost":
        return _LOOPBACK
    return host


def _keep_alive(peer: socket.socket) -> connection.Connection:
    """Wrap a socket as a connection that blocks until a message comes or the peer is gone."""
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection.Connection(peer.detach())


@contextmanager
def _explaining_lost_peer() -> Iterator[None]:
    """Turn a socket's error into one that tells the user what happened and what to do."""
    try:
        yield
    except (EOFError, OSError) as error:
        cause = str(error) or "its connection closed"
        raise ConnectionError(
            f"another process has ended or cannot be reached ({cause}); "
            "--resume goes on from the last checkpoint"
        ) from error
