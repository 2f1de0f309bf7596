"""Forwards a local TCP port to a port in a sandbox."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import grpc

from . import _io_sync
from ._proto.sandboxctl.v1 import forward_pb2, forward_pb2_grpc
from ._target import Target
from .errors import InvalidInput, SetupError

LOOPBACK = "127.0.0.1"
RECEIVE_BYTES = 64 << 10
ACCEPT_RETRY_SECONDS = 0.05
IPV4_TABLE = Path("/proc/net/tcp")
IPV6_TABLE = Path("/proc/net/tcp6")
LOOKUP_ATTEMPTS = 3
"""A table is read in pieces, so a row can be missed while other sockets close."""


class Forward:
    """A listener on 127.0.0.1, as returned by `Sandbox.forward`. Threads serve it until `close`."""

    host = LOOPBACK
    port: int

    def __init__(self, target: Target, sandbox: str, port: int, local_port: int, any_user: bool):
        if not 0 < port < 65536:
            raise InvalidInput(f"{port} is not a port", "pass a number from 1 to 65535")
        if not any_user and not IPV4_TABLE.exists():
            message = "this system cannot tell which user connects to a port"
            raise SetupError(message, "pass any_user=True to accept every user of this machine")
        try:
            self._listener = socket.create_server((LOOPBACK, local_port))
        except (OSError, OverflowError) as error:
            raise SetupError(f"cannot listen on port {local_port}: {error}", "choose another local port") from None
        self.port = self._listener.getsockname()[1]
        self._target = target
        self._first_request = forward_pb2.ForwardRequest(sandbox=sandbox, port=port)
        self._any_user = any_user
        self._channel = _io_sync.open_channel(target)
        self._stub = forward_pb2_grpc.ForwardServiceStub(self._channel)
        self._closed = threading.Event()
        threading.Thread(target=self._accept_connections, name="sandboxctl forward", daemon=True).start()

    def __enter__(self) -> "Forward":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    def close(self) -> None:
        """Stops listening, and closes the open connections."""
        self._closed.set()
        _shut_down(self._listener)
        self._listener.close()
        self._channel.close()

    def _accept_connections(self) -> None:
        while not self._closed.is_set():
            try:
                client, address = self._listener.accept()
            except OSError:
                self._closed.wait(ACCEPT_RETRY_SECONDS)
                continue
            threading.Thread(target=self._relay, args=(client, address[1]), daemon=True).start()

    def _relay(self, client: socket.socket, client_port: int) -> None:
        # gRPC raises ValueError for a call on a channel that has just been closed.
        with client, contextlib.suppress(grpc.RpcError, OSError, ValueError):
            if not self._any_user and _owner_of(client_port, self.port) not in (os.geteuid(), 0):
                return
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            responses = self._stub.Forward(self._requests(client), metadata=self._target.metadata())
            try:
                for response in responses:
                    if response.data:
                        client.sendall(response.data)
                    else:
                        client.shutdown(socket.SHUT_WR)
            finally:
                responses.cancel()
                _shut_down(client)

    def _requests(self, client: socket.socket) -> Iterator[forward_pb2.ForwardRequest]:
        yield self._first_request
        with contextlib.suppress(OSError):
            while data := client.recv(RECEIVE_BYTES):
                yield forward_pb2.ForwardRequest(data=data)
        yield forward_pb2.ForwardRequest()


def _shut_down(connection: socket.socket) -> None:
    """Wakes any thread that waits on the socket, which closing it would not do."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _owner_of(client_port: int, server_port: int) -> int | None:
    """The ID of the user whose loopback socket is connected from `client_port` to `server_port`."""
    # The kernel prints an address as 32-bit words in the machine's byte order. A mapped IPv6 address ends alike.
    loopback = f"{int.from_bytes(socket.inet_aton(LOOPBACK), sys.byteorder):08X}"
    mapped = f"{0:016X}{int.from_bytes(bytes([0, 0, 255, 255]), sys.byteorder):08X}{loopback}"
    wanted = {(f"{host}:{client_port:04X}", f"{host}:{server_port:04X}") for host in (loopback, mapped)}
    for _ in range(LOOKUP_ATTEMPTS):
        for table in filter(Path.exists, (IPV4_TABLE, IPV6_TABLE)):
            for row in table.read_text().splitlines():
                _, local, remote, _, _, _, _, uid, _, inode, *_ = row.split()
                # A socket that its process has closed has no inode, and is listed as root's whoever made it.
                if (local, remote) in wanted and inode != "0":
                    return int(uid)
    return None
