# shellcheck shell=bash
# Makes a tree that can be moved anywhere and needs only the host's C library. Sourced by ./dev,
# which sets $root.
# shellcheck disable=SC2154

# Compiled into the programs or copied beside them, so no shared library leads to their licences.
unlinked_packages=(cli11 cloudpickle cpp-httplib nlohmann_json py-spy uv)

conda_field() { # RECORD FIELD
  sed -n "s/^ \{1,4\}\"$2\": \"\(.*\)\",\{0,1\}\$/\1/p" "$1"
}

copy_licence() { # CONDA_RECORD FOLDER
  local name texts
  name=$(conda_field "$1" name)
  texts=$(conda_field "$1" extracted_package_dir)/info/licenses
  if [[ ! -d $texts ]]; then
    # GCC's libraries put their terms in the environment instead.
    texts=${1%/conda-meta/*}/$(grep -o -m 1 'share/licenses/[^/]*' "$1" || echo share/licenses/none)
  fi
  mkdir -p "$2/$name"
  echo "$name $(conda_field "$1" version), from conda-forge: $(conda_field "$1" license)" \
    >"$2/$name/PACKAGE"
  if [[ -d $texts ]]; then
    cp -r "$texts/." "$2/$name"
  else
    say "the $name package has no licence text; only its licence's name is installed"
  fi
}

# Copies the toolchain's libraries that the programs need, and adds their packages to $records.
copy_libraries() { # DESTINATION FOLDER PROGRAM...
  local name path
  while read -r name path; do
    path=$(realpath "$path")
    [[ $path == "$(realpath "$prefix")"/* ]] || continue
    "$prefix/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded -o "$1/$name" "$path"
    records+=("$(grep -lF "\"lib/${path##*/}\"" "$prefix"/conda-meta/*.json | head -n 1)")
  done < <(
    cd "$2" && env -u LD_LIBRARY_PATH ldd "${@:3}" |
      sed -n 's/^\t\([^ ]*\) => \(\/.*\) (0x.*/\1 \2/p' | sort -u
  )
}

stage_tree() { # EMPTY_FOLDER
  local prefix name record
  local libraries=$1/lib/trainshed docs=$1/share/doc/trainshed
  build installed
  prefix=$(environment build)
  mkdir -p "$libraries" "$docs"
  toolchain cmake --install "$root/build/release" --prefix "$1" --strip >/dev/null
  cp "$root/LICENSE" "$docs"

  local records=() installed=("$1"/bin/*)
  for name in "${unlinked_packages[@]}"; do
    records+=("$prefix/conda-meta/$name"-[0-9]*.json)
  done
  if [[ -e $libraries/libtrainshed-cuda.so ]]; then
    # The plug-in has CUDA's runtime linked in.
    records+=("$prefix"/conda-meta/cuda-cudart-static_linux-64-[0-9]*.json)
  fi
  copy_libraries "$libraries" "$root/build/release/bin" "${installed[@]##*/}"
  copy_libraries "$libraries/tools" "$prefix/bin" uv py-spy
  while read -r record; do
    copy_licence "$record" "$docs/third-party"
  done < <(printf '%s\n' "${records[@]}" | sort -u)

  # RPATH, unlike RUNPATH, wins over LD_LIBRARY_PATH, where a framework may have put its own gRPC.
  # The guard is a plain .so, and gets none: it is loaded into every job, and needs only libc.
  # shellcheck disable=SC2016
  {
    "$prefix/bin/patchelf" --force-rpath --set-rpath '$ORIGIN/../lib/trainshed' "$1"/bin/*
    "$prefix/bin/patchelf" --force-rpath --set-rpath '$ORIGIN' "$libraries"/*.so.* \
      "$libraries"/tools/{uv,py-spy,*.so.*}
  }
  stage_gpu_check "$1"
}

stage_gpu_check() { # TREE
  local source=$root/tools
  install -m 755 "$source/gpu_check/trainshed-gpu-check" "$1/bin"
  mkdir -p "$1/share/trainshed"
  (cd "$source" && find gpu_check -name '*.py' -exec cp --parents -t "$1/share/trainshed" {} +)
  # The models that it times.
  cp -r "$source/gpu_check/models" "$1/share/trainshed/gpu_check"
  (cd "$root" && cp --parents -t "$1/share/trainshed" benchmarks/{,torch_}models.py)
  # Or any other package of that name would hide it.
  touch "$1/share/trainshed/benchmarks/__init__.py"
}

# Sets $stage to a folder that is removed when ./dev exits.
make_stage() {
  stage=$(mktemp -d)
  trap 'rm -rf "$stage"' EXIT
}

install_tree() { # PREFIX
  [[ $# == 1 && -n $1 ]] || die "usage: ./dev install PREFIX"
  mkdir -p -- "$1"
  make_stage
  stage_tree "$stage"
  # Replacing files, and never writing into them, lets running servers and workers carry on.
  cp -r --remove-destination -- "$stage"/* "$1"
  say "installed $(realpath -- "$1")/bin/trainshed"
}

package() {
  local name
  name=trainshed-$(sed -n 's/^project(trainshed VERSION \([^ ]*\).*/\1/p' "$root/CMakeLists.txt")
  local archive=$root/build/$name-linux-x86_64.tar.xz
  # It is for other hosts, whatever toolkits this one has.
  plugins cuda hip
  make_stage
  stage_tree "$stage/$name"
  tar --create --xz --sort=name --owner=0 --group=0 --numeric-owner \
    --file "$archive" --directory "$stage" "$name"
  echo "$archive"
}
