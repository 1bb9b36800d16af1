"""What a test holds: a cluster in namespaces of its own, whose networks lead nowhere else."""

import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Self

from cluster.api import Api, path_of
from cluster.container import Image
from cluster.control_plane import API_PORT, kubeconfig
from harness import ROOT, TIMEOUT, Json, dev, wait_until

# The machine's mounts stay as they are, but for /proc.
_UNSHARE = "unshare --map-root-user --net --pid --mount-proc --fork --kill-child"


class Cluster:
    """Any number of threads may share one. `close` ends every process in it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.programs = Path(dev("exec", "cluster", "sh", "-c", "command -v etcd")).parent
        self._log = folder / "kubelet.log"
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._calls, theirs = multiprocessing.Pipe()
        env = {
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/e2e",
        }
        inside = [sys.executable, "-m", "cluster.inside", folder, str(theirs.fileno())]
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*_UNSHARE.split(), *inside],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        try:
            self.ca_file, token = self._call("credentials")
            self.address = self.forward(API_PORT)
        except BaseException:
            self._end()
            raise
        self.api = Api(self.address, self.ca_file, token)
        # For helm and kubectl.
        self.kubeconfig = folder / "admin.kubeconfig"
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(kubeconfig(self.address, self.ca_file, token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        complaints = self._log.read_text(errors="replace")
        self.api.close()
        self._end()
        assert not complaints, f"the stand-in for the kubelet failed:\n{complaints}"

    def forward(self, port: int) -> str:
        """An address on the test's own loopback that leads to `port` in the cluster."""
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self._call("forward", port, handle=listener.fileno())
            return f"127.0.0.1:{listener.getsockname()[1]}"

    def restart_api_server(self) -> None:
        """Breaks every watch. One that resumes from before the last change is told 410."""
        self._call("restart_api_server")

    def add_node(
        self,
        name: str,
        cpu: str = "8",
        memory: str = "16Gi",
        resources: Mapping[str, object] | None = None,
        labels: Mapping[str, str] | None = None,
        taints: Sequence[Json] = (),
        own_network: bool = False,
    ) -> None:
        """Without `own_network` its pods share one loopback with the control plane."""
        offered = {"cpu": cpu, "memory": memory, "pods": 110, "ephemeral-storage": "100Gi"}
        capacity = {key: str(value) for key, value in {**offered, **(resources or {})}.items()}
        usual = {"hostname": name, "os": "linux", "arch": "amd64"}
        all_labels = {f"kubernetes.io/{key}": value for key, value in usual.items()}
        ready = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
        node = {
            "metadata": {"name": name, "labels": {**all_labels, **(labels or {})}},
            "spec": {"taints": list(taints)},
            "status": {"capacity": capacity, "allocatable": capacity, "conditions": [ready]},
        }
        self._call("add_node", node, own_network)

    def power_off(self, name: str) -> None:
        """The node's pods die unreported, and its network goes silent. It stays in the API."""
        self._call("power_off", name)

    def remove_node(self, name: str) -> None:
        """Its pods die unreported. Kubernetes takes up to a minute to call them failed."""
        self._call("remove_node", name)

    def add_image(
        self,
        name: str,
        files: Mapping[str, str | Path] | None = None,
        env: Mapping[str, str] | None = None,
        entrypoint: Sequence[str] = (),
        user: int = 0,
    ) -> None:
        """The host's /usr, with the host's `files` at their paths in the container; read-only."""
        sources = {target: Path(source).resolve() for target, source in (files or {}).items()}
        self._call("add_image", name, Image(sources, dict(env or {}), list(entrypoint), user))

    def add_namespace(self, labels: Mapping[str, str] | None = None) -> str:
        name = f"test-{next(self._numbers)}"
        self.api.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        wait_until(lambda: self.api.find(path_of("serviceaccounts", name, "default")))
        wait_until(lambda: self.api.find(path_of("configmaps", name, "kube-root-ca.crt")))
        return name

    def remove_namespace(self, namespace: str, patience: float = TIMEOUT) -> None:
        """Returns once it has no pods. The rest goes later."""
        self.api.delete(f"/api/v1/namespaces/{namespace}")
        self.api.delete(path_of("pods", namespace), gracePeriodSeconds=1)
        wait_until(lambda: not self.pods(namespace), patience)

    def token(self, namespace: str, service_account: str) -> str:
        path = path_of("serviceaccounts", namespace, service_account, "token")
        return self.api.post(path, {"spec": {}})["status"]["token"]

    def volume(self, namespace: str, claim: str) -> Path:
        """The host's folder behind a claim."""
        path = path_of("persistentvolumeclaims", namespace, claim)
        name = wait_until(lambda: self.api.get(path)["spec"].get("volumeName"))
        return Path(self.api.get(f"/api/v1/persistentvolumes/{name}")["spec"]["hostPath"]["path"])

    def pods(self, namespace: str, selector: str = "") -> list[Json]:
        return self.api.items(path_of("pods", namespace), labelSelector=selector)

    def logs(self, namespace: str, pod: str, container: str | None = None) -> str:
        """Across the container's restarts, and even once the pod is gone."""
        return self._call("logs", namespace, pod, container)

    def exec(self, namespace: str, pod: str, *command: object) -> subprocess.CompletedProcess[str]:
        return self._call("exec", namespace, pod, list(map(str, command)))

    def kill(self, namespace: str, pod: str) -> None:
        """Sends SIGKILL to its first container."""
        self._call("kill", namespace, pod)

    def evict(self, namespace: str, pod: str) -> None:
        """As `kubectl drain` does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.api.post(path_of("pods", namespace, pod, "eviction"), eviction)

    def evict_for_pressure(self, namespace: str, pod: str) -> None:
        """As a kubelet does when its node runs out of memory. The pod stays in the API."""
        self._call("evict", namespace, pod)

    def rotate_token(self, namespace: str, pod: str) -> None:
        """Gives the pod a new token. The API honours the old one for at most 10 s more."""
        name = self.api.get(path_of("pods", namespace, pod))["spec"]["serviceAccountName"]
        # A token is good only for the very account that it was made for.
        account = self.api.delete(path_of("serviceaccounts", namespace, name))
        kept = ("name", "labels", "annotations")
        account["metadata"] = {key: account["metadata"].get(key) for key in kept}
        self.api.post(path_of("serviceaccounts", namespace), account)
        self._call("renew_volumes", namespace, pod)

    def _call(self, name: str, *args: object, handle: int | None = None) -> Any:
        with self._lock:
            try:
                self._calls.send((name, args))
                if handle is not None:
                    send_handle(self._calls, handle, self._process.pid)
                result, failure = self._calls.recv()
            except (EOFError, OSError):
                raise RuntimeError(f"the cluster is gone:\n{self._log.read_text()}") from None
        if failure:
            raise RuntimeError(failure)
        return result

    def _end(self) -> None:
        self._calls.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
