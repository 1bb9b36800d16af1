# From the top of the checkout:  docker build -f deploy/Dockerfile -t trainshed .

# What jobs run in. It needs glibc 2.28 or newer and a shell; the `lab` stage needs pip too.
ARG BASE=python:3.12-slim
# Debian 12. Only files that run on any base are taken from it.
ARG BUILDER=debian:bookworm-slim

FROM ${BUILDER} AS compile
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl
# The trainer's GPU plug-ins: either, both or none.
ARG PLUGINS="cuda hip"
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache/trainshed \
    if [ -n "$PLUGINS" ]; then ./dev plugins $PLUGINS; fi && ./dev install /tree

# `--build-context tree=FOLDER` puts what `./dev install FOLDER` made in the place of this stage.
FROM scratch AS tree
COPY --from=compile /tree/ /

FROM ${BUILDER} AS init
RUN apt-get update && apt-get install --yes --no-install-recommends tini

FROM ${BASE} AS runtime
USER 0
# Triton, and so torch.compile, builds a little C when it runs.
RUN if ! command -v cc && command -v apt-get; then \
      apt-get update && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
      && rm -r /var/lib/apt/lists/*; \
    fi
# What the trainer multiplies with on NVIDIA's GPUs. Empty leaves it out, as does a base that has it.
ARG CUBLAS=nvidia-cublas-cu12==12.9.1.4
RUN if [ -n "$CUBLAS" ] && python3 -m pip --version \
      && [ -z "$(find / -xdev -name 'libcublas.so.1[23]' -print -quit)" ]; then \
      HOME=/root PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-deps "$CUBLAS"; \
    fi
# The operator's account. Some bases have another with this number.
RUN sed -i '/^[^:]*:[^:]*:1000:/d' /etc/passwd /etc/group \
    && echo 'trainshed:x:1000:1000::/var/lib/trainshed/home:/bin/sh' >>/etc/passwd \
    && echo 'trainshed:x:1000:' >>/etc/group \
    && install -d -o 1000 -g 1000 /var/lib/trainshed /var/lib/trainshed/home /work \
    && mkdir -p /etc/trainshed \
    && echo 'server = /var/lib/trainshed/state/server.sock' >/etc/trainshed/client.conf
COPY --from=init /usr/bin/tini-static /usr/local/bin/tini
COPY --from=init /usr/share/doc/tini/copyright /usr/local/share/doc/tini/
COPY --from=tree / /usr/local/
# GKE mounts NVIDIA's driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    HOME=/var/lib/trainshed/home \
    TRAINSHED_HOME=/var/lib/trainshed/state \
    TRAINSHED_LISTEN=0.0.0.0:7411 \
    TRAINSHED_MAKE_ACCOUNTS=50001 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Only root can run each user's jobs under an account of their own. No job is root. With the group
# named, root's other groups in the base are left out, and so jobs get only those of --group-add.
USER 0:0
WORKDIR /work
VOLUME /var/lib/trainshed
EXPOSE 7411
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m CMD ["trainshed", "server", "status"]
# With -s it collects orphans under `--pid host` too.
ENTRYPOINT ["/usr/local/bin/tini", "-s", "--"]
CMD ["trainshed-server"]

# The same, with JupyterLab, the Python client and its kernel.
FROM runtime AS lab
COPY pyproject.toml LICENSE /tmp/client/
COPY docs/python.md /tmp/client/docs/
COPY client/python /tmp/client/client/python
# More for pip to install, such as "torch pandas".
ARG PACKAGES=""
RUN export HOME=/root PIP_BREAK_SYSTEM_PACKAGES=1 \
    && python3 -m pip install --no-cache-dir '/tmp/client[jupyter]' jupyterlab $PACKAGES \
    && python3 -m trainshed install-kernel --prefix /usr/local \
    && rm -r /tmp/client

# Last, so that it is the default.
FROM runtime AS server
