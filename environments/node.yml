# What makes a guest a real node of the test cluster. The version is that of cluster.yml.
channels: [conda-forge]
dependencies:
  - kubernetes-node=1.34
