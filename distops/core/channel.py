"""The socket between a supervisor and the processes of its ranks: one JSON object a packet."""

import json
import socket
from collections.abc import Sequence
from typing import Any

ADDRESS_VARIABLE = "DISTOPS_SUPERVISOR"
MAX_PACKET_BYTES = 200_000

Message = dict[str, Any]


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0{address}")  # Abstract, so no file outlives the job.
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def connect(address: str) -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        link.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        link.connect(f"\0{address}")
    except OSError:
        link.close()
        raise
    return link


def send(link: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    packet = json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace")
    if fds:
        socket.send_fds(link, [packet], fds)
    else:
        link.send(packet, socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> tuple[Message | None, list[int]]:
    """The next message and the descriptors that came with it; None once the other end is gone."""
    try:
        packet, fds, _, _ = socket.recv_fds(link, MAX_PACKET_BYTES, 4)
    except ConnectionResetError:
        # The other end died with our messages unread. Its own last words are still queued.
        return receive(link)
    return (json.loads(packet) if packet else None), fds
