#!/bin/sh
# The first process of the guest that runs containers. It does what they need of a system's start.

export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o mode=755 tmpfs /run
mount --make-rshared /
hostname guest
echo '127.0.0.1 localhost guest' >/etc/hosts
modprobe --all virtio_pci virtio_net overlay br_netfilter
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
# QEMU drops what is sent this way. Without a route, no packet would reach a Service's rules.
ip route add default via 10.0.2.2

# shellcheck source=tests/vm/serve.sh
. /serve.sh
