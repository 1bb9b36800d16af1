# shellcheck shell=bash
# A kernel and a disk, for `./dev data container-host`: the guest in which the tests run Docker's
# engine and a kubelet. It needs root. Sourced by tools/data.sh.

container_host_packages=(containerd containernetworking-plugins curl dnsmasq-base docker-buildx
  docker-cli docker.io e2fsprogs iproute2 iptables kmod nfs-kernel-server procps runc)

# Runs in the new system. The kernel is only unpacked, as installing it would build an initramfs.
fill_container_host() { # PACKAGE...
  printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
  chmod +x /usr/sbin/policy-rc.d
  apt-get install --yes --no-install-recommends "$@"
  cd /tmp || return
  apt-get download "$(apt-cache depends linux-image-cloud-amd64 |
    awk '$1 == "Depends:" { print $2; exit }')"
  dpkg-deb --fsys-tarfile ./*.deb | tar --extract --keep-directory-symlink --directory /
  depmod "$(ls /lib/modules)"
  apt-get clean
  rm -r ./*.deb /var/lib/apt/lists/*
  : >/etc/resolv.conf
}

get_container_host() {
  # Debian 12's Docker is from 2020, and its containerd is too old for a kubelet to support.
  bootstrap_debian trixie || return
  # In namespaces, so that no service that a package starts can outlive the installation.
  unshare --pid --fork --mount chroot root /usr/bin/env PATH=/usr/sbin:/usr/bin LC_ALL=C \
    DEBIAN_FRONTEND=noninteractive bash -ec "$(declare -f fill_container_host)
      mount -t proc proc /proc
      fill_container_host ${container_host_packages[*]}" || return
  mv root/boot/vmlinuz-* vmlinuz || return
  # The new system's own mke2fs, since this machine may have none.
  local libraries=root/usr/lib/x86_64-linux-gnu
  MKE2FS_CONFIG=root/etc/mke2fs.conf "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
    root/usr/sbin/mke2fs -t ext4 -O ^has_journal -d root disk 8G && rm -r root
}
