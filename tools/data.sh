# shellcheck shell=bash
# Unpacks what the tests need from Debian's packages into the cache, without root. Sourced by ./dev,
# which sets $cache.
# shellcheck disable=SC2154

# shellcheck source=tools/browser.sh
source "$root/tools/browser.sh"
# shellcheck source=tools/container_host.sh
source "$root/tools/container_host.sh"
# shellcheck source=tools/debian.sh
source "$root/tools/debian.sh"

apt_options=(--quiet)
# Of the four files' unpacked content, in the order of their names.
fashion_mnist_sha256=71f30403b19a558acc1ed561522a427eb8214d5f61bb11f897a94b04de4da7a3

# Runs a function that uses apt. If the system's package lists are missing or stale, which only root
# could mend, runs it again with lists of our own.
with_package_lists() { # FUNCTION
  "$1" && return
  local state=$cache/apt
  mkdir -p "$state/lists/partial" "$state/cache/archives/partial"
  apt_options+=(-o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache")
  # A source that cannot be reached need not be one that we want.
  apt-get "${apt_options[@]}" update || true
  "$1"
}

unpack_packages() { # PACKAGE...
  local file
  apt-get "${apt_options[@]}" download "$@" || return
  for file in ./*.deb; do
    dpkg-deb --extract "$file" . && rm "$file" || return
  done
}

unpack_fashion_mnist() {
  unpack_packages dataset-fashion-mnist && mv usr/share/datasets/fashion-mnist/*.gz .
}

# Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
get_fashion_mnist() {
  command -v apt-get && with_package_lists unpack_fashion_mnist && return
  local name
  for name in {train,t10k}-{images-idx3,labels-idx1}-ubyte.gz; do
    download "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/$name" \
      "$name" || return
  done
  [[ $(gzip -dc ./*.gz | sha256sum) == "$fashion_mnist_sha256 "* ]] ||
    die "the files do not have the pinned checksum"
}

unpack_vm() {
  local kernel emulator
  kernel=$(apt-cache "${apt_options[@]}" depends linux-image-cloud-amd64 |
    awk '$1 == "Depends:" { print $2; exit }')
  # QEMU and its firmware, with whichever of its libraries this host lacks.
  mapfile -t emulator < <(
    apt-get "${apt_options[@]}" install --simulate --no-install-recommends qemu-system-x86 |
      awk '$1 == "Inst" { print $2 }'
    printf '%s\n' qemu-system-{x86,common,data} seabios busybox-static
  )
  [[ -n $kernel ]] && unpack_packages "$kernel" "${emulator[@]}" &&
    mv boot/vmlinuz-* vmlinuz && rm -rf {.,usr}/lib/modules
}

get_vm() { with_package_lists unpack_vm; }

unpack_promtool() {
  # Before Debian 13 it came with the server.
  { unpack_packages promtool || unpack_packages prometheus; } && mv usr/bin/promtool . &&
    rm -rf etc lib usr var
}

get_promtool() { with_package_lists unpack_promtool; }

unpack_task_spooler() { unpack_packages task-spooler; }

get_task_spooler() { with_package_lists unpack_task_spooler; }

unpack_gvisor() { unpack_packages runsc; }

get_gvisor() { with_package_lists unpack_gvisor; }

install_wheels() { # NAME FOLDER
  within frameworks python -m pip install --target "$2" --no-deps --only-binary :all: \
    --no-cache-dir --require-hashes --requirement "$root/environments/$1.txt"
}

get_cuda_bindings() { install_wheels cuda-bindings .; }

# A failure's summary tells a library's lines from the user's by that name.
get_cuda_torch() { install_wheels cuda-torch site-packages; }

# Prints the folder of NAME, filling it on first use.
data() { # NAME
  local names='fashion-mnist|vm|browser|debian|cuda-bindings|cuda-torch|hip-headers|promtool'
  names+='|task-spooler|gvisor|container-host'
  [[ ${1-} =~ ^($names)$ ]] || die "usage: ./dev data $names"
  local folder=$cache/data/$1
  mkdir -p "$cache/data"
  (
    flock 9
    [[ ! -e $folder/.complete ]] || exit 0
    say "unpacking $1 in $folder"
    rm -rf "$folder"
    mkdir "$folder"
    (cd "$folder" && "get_${1//-/_}") >"$folder.log" 2>&1 || {
      tail -n 30 "$folder.log" >&2
      die "cannot get $1; $folder.log has the whole log"
    }
    touch "$folder/.complete"
  ) 9>"$folder.lock"
  echo "$folder"
}
