version: v2
lint:
  use: [STANDARD]
  ignore: [grpc, tensorboard]  # Their layouts are not ours to choose.
breaking:
  use: [FILE]
