"""Finds a server's addresses as other programs do.

gRPC's own resolver knows only DNS and /etc/hosts, and not mDNS or the rest of NSS. The variable
that changes that is read once for the whole process, perhaps by another library's import.
"""

import socket

from trainshed.errors import ServerUnavailable


def resolve(address: str) -> str:
    """The gRPC target for HOST:PORT: a list of addresses, which it tries in their order."""
    host, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ServerUnavailable(
            f"cannot reach the server at {address}: its name is unknown"
        ) from None
    # A list has one family. gRPC reaches the mapped form by IPv4 where there is no IPv6.
    hosts = [
        f"::ffff:{where[0]}"
        if len(where) == 2
        else f"{where[0]}%25{where[3]}"
        if where[3]
        else where[0]
        for *_, where in found
    ]
    return "ipv6:" + ",".join(f"[{one}]:{port}" for one in dict.fromkeys(hosts))
