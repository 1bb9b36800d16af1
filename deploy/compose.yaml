# A server with JupyterLab beside it. Choose one profile: cpu, nvidia or amd.
#
#   docker compose -f deploy/compose.yaml --profile nvidia up --build --detach
name: trainshed

# Both run one image and share /work, so a notebook's jobs find its files and its packages.
x-image: &image
  image: trainshed-lab
  restart: unless-stopped
  volumes:
    - state:/var/lib/trainshed
    - work:/work

x-server: &server
  <<: *image
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: lab
    args:
      BASE: ${BASE:-python:3.12-slim}
      PACKAGES: ${PACKAGES:-}
      # Passed on only if it is set.
      CUBLAS:
  # What all jobs may have together, their shared memory included. None of it is swapped.
  mem_limit: ${MEMORY:-16g}
  memswap_limit: ${MEMORY:-16g}
  # Data loaders pass batches through /dev/shm, and Docker's 64 MiB holds hardly one.
  shm_size: ${MEMORY:-16g}
  # With `host`, the server can match a GPU driver's figures to its jobs' processes.
  pid: ${PID_MODE:-}
  environment:
    TRAINSHED_ADVERTISE: ${ADVERTISE:-localhost}
  ports:
    - ${BIND:-127.0.0.1}:7411:7411

services:
  cpu:
    <<: *server
    profiles: [cpu]

  nvidia:
    <<: *server
    profiles: [nvidia]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  amd:
    <<: *server
    profiles: [amd]
    devices: [/dev/kfd, /dev/dri]
    # The host's groups of those devices, by number: `stat -c %g /dev/kfd`.
    group_add: ["${RENDER_GROUP:-video}"]

  lab:
    <<: *image
    profiles: [cpu, nvidia, amd]
    # The server's service builds it.
    pull_policy: never
    # The operator's account, which has /work and the server's socket. Users' jobs have others.
    user: "1000:1000"
    command: [jupyter, lab, --ip=0.0.0.0, --port=8888, --no-browser]
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('127.0.0.1', 8888))"]
    # It has a token, but no TLS.
    ports:
      - 127.0.0.1:8888:8888
    depends_on:
      cpu: {condition: service_healthy, required: false}
      nvidia: {condition: service_healthy, required: false}
      amd: {condition: service_healthy, required: false}

volumes:
  state:
  work:
