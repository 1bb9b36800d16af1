# The image that deploy/Dockerfile builds. It runs the server, and brings the worker to jobs' pods.
image:
  repository: trainshed
  # Empty: the chart's appVersion.
  tag: ""
  # For the server's pod, and wherever a job's pod has this image.
  pullPolicy: IfNotPresent
# The names of Secrets, for the server's pod and for jobs' pods.
imagePullSecrets: []

# The account of the server and of every job. They share files on the jobs' volume.
user: 1000

jobs:
  # For jobs that name no --image. Empty: the image above.
  image: ""
  # Each of these is a --kube-* flag of the server. Empty: the server's default.
  memory: ""
  maxMemory: ""
  maxPending: ""
  pullTimeout: ""
  gangTimeout: ""
  nodeTimeout: ""
  # nvidia, amd, or a resource's name. It needs gpuMemory, the size of the largest card.
  gpus: ""
  gpuMemory: ""
  # none or hami.
  gpuSharing: ""
  # Groups of the nodes, by number, for pods with GPUs. AMD's need what `stat -c %g /dev/kfd` prints.
  supplementalGroups: []
  # The `metadata` and `spec` that every job's pod starts from, and `gpuSpec` for those with GPUs.
  # The job's container is named `job`.
  podTemplate: {}

# Any other flag of the server, without its dashes. A list repeats the flag.
settings: {}

# The HOST[:PORT] that `trainshed user add` prints and that workers dial. Empty: the Service.
advertise: ""

tls:
  # A Secret with tls.crt and tls.key, good for the advertised name. Empty: the server makes its own.
  secretName: ""
  # The key in that Secret of the authority that signed it. Empty: a public authority did.
  caKey: ""

service:
  type: ClusterIP
  port: 7411
  annotations: {}

# The status page and /metrics. They are on the pod's loopback, for `kubectl port-forward`.
http:
  enabled: true
  port: 7412
  # Serve them over HTTPS behind the Service NAME-http instead, for Prometheus or an Ingress.
  expose: false

# Neither claim is deleted with the release.
persistence:
  # The store, logs, uploads, results and keys. It must be a block device, not NFS.
  state:
    existingClaim: ""
    storageClass: ""
    accessMode: ReadWriteOnce
    size: 50Gi
  # Checkpoints and working folders. Every node that runs jobs mounts it.
  jobs:
    existingClaim: ""
    storageClass: ""
    accessMode: ReadWriteMany
    size: 100Gi

server:
  resources:
    requests:
      cpu: 250m
      memory: 512Mi
    limits:
      memory: 2Gi
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
