"""Makes and sets a virtual cable, as `ip` would if every machine had it.

usage: veth.py add PID     one end here, and the other in the network namespace of PID
       veth.py up [IPV4]   brings up this end, and loopback
       veth.py down
"""

import fcntl
import os
import socket
import struct
import sys

NAME = b"cable"
RTM_NEWLINK, CREATE_AND_ACKNOWLEDGE = 16, 0x605
IFLA_IFNAME, IFLA_LINKINFO, IFLA_NET_NS_PID = 3, 18, 19
IFLA_INFO_KIND, IFLA_INFO_DATA, VETH_INFO_PEER = 1, 2, 1
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1


def attribute(kind, data):
    return struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)


def add(pid, name_here=NAME):
    def end(name):
        return bytes(16) + attribute(IFLA_IFNAME, name + b"\0")

    there = attribute(IFLA_NET_NS_PID, struct.pack("I", int(pid)))
    peer = attribute(VETH_INFO_PEER, end(NAME) + there)
    kind = attribute(IFLA_INFO_KIND, b"veth") + attribute(IFLA_INFO_DATA, peer)
    body = end(name_here) + attribute(IFLA_LINKINFO, kind)
    header = struct.pack("IHHII", 16 + len(body), RTM_NEWLINK, CREATE_AND_ACKNOWLEDGE, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + body)
        if error := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            sys.exit(f"cannot make a veth pair: {os.strerror(error)}")


def configure(request, name, value):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, request, struct.pack("16s24s", name, value))


def up(address=None, name=NAME):
    if address:
        configure(
            SIOCSIFADDR, name, struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(address))
        )
    for each in (b"lo", name):
        configure(SIOCSIFFLAGS, each, struct.pack("H", IFF_UP))


def down(name=NAME):
    configure(SIOCSIFFLAGS, name, b"")


if __name__ == "__main__":
    {"add": add, "up": up, "down": down}[sys.argv[1]](*sys.argv[2:])
