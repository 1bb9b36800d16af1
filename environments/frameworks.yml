# What the tests and benchmarks run in. Apart from build.yml because the frameworks pin their own
# gRPC, protobuf and Abseil.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pytorch-cpu=2.10
  - tensorflow-cpu=2.19
  - keras=3.15
  - jax=0.9
  - jaxlib=0.9=cpu*
  - nvidia-ml-py=13
  - scikit-learn=1.9
  - tqdm=4.70
  - pytest=9.1
  - pytest-timeout=2.4
  - pytest-xdist=3.8
  - grpcurl=1.9
  # The Python client, and what builds it.
  - cloudpickle=3.1
  - hatchling=1.32
  - pip
  - types-protobuf=7.34
  # Notebooks.
  - ipykernel=7.4
  - jupyter_client=8.10
  - jupyter_kernel_test=0.7
  - jupyterlab=4.6
  - nbclient=0.11
  - ipywidgets=8.1
  - matplotlib-base=3.11
  - pandas=3.0
  - selenium=4.51
  # The Hugging Face example.
  - transformers=5.17
  - accelerate=1.13
  # Stock scripts that are killed and resumed.
  - lightning=2
  # Opened through a forwarded port. It imports pkg_resources, which later setuptools lack.
  - tensorboard=2.19
  - setuptools=80
  # Tools that hand their work to Trainshed.
  - joblib=1
  - hydra-core=1.3
  - optuna=4
