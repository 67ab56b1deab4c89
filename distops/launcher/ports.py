"""Finds a port for the rendezvous, and keeps other launches off it until a rank has bound it."""

import errno
import os
import socket

from distops.core.errors import DistopsError

# Below Linux's ephemeral range, so that no outgoing connection takes the port meanwhile.
_CANDIDATES = range(20_000, 29_000)


class Port:
    def __init__(self, address: str, asked: int | None = None) -> None:
        for _ in range(1 if asked else 200):
            self.number = asked or _CANDIDATES[int.from_bytes(os.urandom(4)) % len(_CANDIDATES)]
            try:
                self._claim = _claim(address, self.number)
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise DistopsError(
                        f"{address} is not an address of this machine ({error.strerror}): correct "
                        "--master-addr, or leave it out."
                    ) from error
                reason = error.strerror
            else:
                return
        raise DistopsError(
            f"port {self.number} is busy or not allowed ({reason}): pick another, or leave out "
            "--master-port to get a free one."
        )

    def release(self) -> None:
        self._claim.close()


def _claim(address: str, number: int) -> socket.socket:
    family, *_, endpoint = socket.getaddrinfo(address.encode(), number, type=socket.SOCK_STREAM)[0]
    # torch listens on every interface, whatever the address.
    for target in (endpoint, ("", number)):
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(target)
    # The port itself must stay free for the rank, so launches agree through a name.
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0distops-port-{number}")
    except OSError:
        claim.close()
        raise
    return claim
