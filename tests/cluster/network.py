"""The networks of the nodes. Those that have their own are joined by a bridge in the cluster's."""

import fcntl
import ipaddress
import itertools
import socket
import struct
import subprocess
import sys
from dataclasses import dataclass

from remote import veth

_BRIDGE = b"nodes"
_BRIDGE_ADDRESS = ipaddress.IPv4Address("10.77.0.1")
_SIOCBRADDBR, _SIOCBRADDIF = 0x89A0, 0x89A2
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Network:
    """By default the cluster's own loopback, which all such nodes share."""

    # The address of the node's pods, and the one at which they reach the server's.
    address: str = "127.0.0.1"
    services: str = "127.0.0.1"
    # What goes before a command that is to run in it.
    enter: tuple[str, ...] = ()
    cable: bytes = b""

    def cut(self) -> None:
        """Nobody is told: packets just stop arriving."""
        if self.cable:
            veth.down(self.cable)


def make_network() -> Network:
    """A network namespace, which lasts as long as the cluster."""
    number = next(_numbers)
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
    )
    with holder.stdout:
        holder.stdout.readline()
    network = Network(
        address=str(_BRIDGE_ADDRESS + number),
        services=str(_BRIDGE_ADDRESS),
        enter=("nsenter", f"--net=/proc/{holder.pid}/ns/net"),
        cable=b"node%d" % number,
    )
    if number == 1:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCBRADDBR, _BRIDGE + b"\0")
        veth.up(network.services, _BRIDGE)
    veth.add(holder.pid, network.cable)
    index = socket.if_nametoindex(network.cable.decode())
    veth.configure(_SIOCBRADDIF, _BRIDGE, struct.pack("i", index))
    veth.up(name=network.cable)
    its_end = [sys.executable, "-I", "-S", veth.__file__, "up", network.address]
    subprocess.run([*network.enter, *its_end], check=True)
    return network
