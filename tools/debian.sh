# shellcheck shell=bash
# A small Debian system, for `./dev data debian`: the tests' base image, and the guest in which they
# run systemd. It needs root. Sourced by tools/data.sh.

unpack_debootstrap() { unpack_packages debootstrap; }

# Makes the folder `root`.
bootstrap_debian() { # SUITE [FLAG...]
  ((EUID == 0)) || die "debootstrap needs root"
  with_package_lists unpack_debootstrap || return
  # In a namespace, so that nothing that it mounts can outlive it.
  DEBOOTSTRAP_DIR=$PWD/usr/share/debootstrap unshare --mount usr/sbin/debootstrap \
    --variant=minbase "${@:2}" "$1" root || return
  rm -r usr root/var/cache/apt/archives/*.deb
}

get_debian() { bootstrap_debian bookworm --include=systemd,python3-pip; }
