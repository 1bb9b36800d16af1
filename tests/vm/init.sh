#!/bin/busybox sh
# shellcheck shell=dash
# The first process of the guest that has only busybox.

/bin/busybox --install -s /bin
export PATH=/opt/trainshed/bin:/bin
mkdir -p /proc /sys /dev /tmp /disk
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
echo '+memory +cpu +pids' >/sys/fs/cgroup/cgroup.subtree_control
# Only a real filesystem has file cache that can be reclaimed.
until [ -b /dev/nvme0n1 ]; do usleep 20000; done
mke2fs /dev/nvme0n1 >/dev/null
mount -t ext4 /dev/nvme0n1 /disk
chmod 1777 /tmp /disk

# shellcheck source=tests/vm/serve.sh
. /serve.sh
