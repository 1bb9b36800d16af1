# The compiler and every C++ library.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=14.4
  - sysroot_linux-64=2.28  # The oldest glibc that the programs run on.
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - mold=2.40
  - patchelf=0.19
  - libgrpc=1.80
  - libprotobuf=6.33
  - libabseil=20260107
  - rocksdb=11.8
  - re2=2025.11
  - openssl=3.6
  - cli11=2.7
  - nlohmann_json=3.12
  - cpp-httplib=0.43  # The status page, and calls to the Kubernetes API.
  - prometheus-cpp=1.3
  - gtest=1.17
  - gmock=1.17
  - cloudpickle=3.1  # Workers supply it, with the Python client, to jobs that lack them.
  # Programs that are installed beside the worker: they make jobs' environments, and read stacks.
  - uv=0.12
  - py-spy=0.4
  # The built-in trainer.
  - onednn=3.13=omp*
  - hdf5=1.14=nompi*
  - libzip=1.12
  # The GPU vendors' headers, and a real HIP runtime for the tests. No program links to them.
  - cuda-nvml-dev=13.2
  - cuda-cudart-dev_linux-64=13.2
  - hip-runtime-amd=6.3
  # RocksDB's CMake package looks for these.
  - zlib=1.3
  - zstd=1.5
  - snappy=1.2
  - lz4-c=1.10
  - bzip2=1.0
  - gflags=2.3
