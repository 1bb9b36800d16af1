"""The Helm chart, installed in a namespace of its own, with the real server in its pod."""

import itertools
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Self

from cluster.api import path_of
from cluster.cluster import Cluster
from cluster.helm import CHART, helm
from cluster.pod_inputs import DEFAULT_PATH
from harness import BIN, HOG, ROOT, TIMEOUT, Json, Shed, dev, wait_until

IMAGE = "trainshed:test"
# Every pod shares one loopback.
_ports = itertools.count(7420)


def build_libraries() -> dict[str, Path]:
    """Files for an image. Unlike an installed worker, the build's brings no libraries along."""
    toolchain = Path(dev("exec", "build", "sh", "-c", "command -v ninja")).parents[1]
    return {str(toolchain): toolchain}


def add_trainshed_image(cluster: Cluster) -> None:
    """Shaped as deploy/Dockerfile's. It also has this Python, the hog and the Python client."""
    same_place = [BIN.parent, *build_libraries().values(), sys.prefix, HOG, ROOT / "client/python"]
    files = {str(path): path for path in same_place if os.path.exists(path)}
    env = {
        "PATH": f"{BIN}:{sys.prefix}/bin:{DEFAULT_PATH}",
        "ASAN_OPTIONS": "detect_container_overflow=0",
    }
    files["/init"] = cluster.programs / "tini"
    cluster.add_image(IMAGE, files, env, entrypoint=["/init", "--"], user=1000)


class Release:
    """`values` are the chart's. Pods must meet the `restricted` standard unless `security` differs.

    The server's pod gets a node of its own, where no job is placed.
    """

    name = "trainshed"
    pod = "trainshed-0"
    patience = TIMEOUT

    def __init__(
        self,
        cluster: Cluster,
        values: Json | None = None,
        namespace: str | None = None,
        security: str = "restricted",
    ) -> None:
        self.cluster = cluster
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.namespace = namespace or cluster.add_namespace(labels)
        self.port, self.http_port = next(_ports), next(_ports)
        # The address is where the test reaches the server.
        self._own_values, self.address = self._make_room()
        self.upgrade(values)

    def _make_room(self) -> tuple[Json, str]:
        """Prepares what the server's pod needs. Returns the values for that, and its address."""
        node = f"server-{self.port}"
        taint = {"key": "server", "effect": "NoSchedule"}
        self.cluster.add_node(node, taints=[taint])
        add_trainshed_image(self.cluster)
        repository, tag = IMAGE.split(":")
        values = {
            "image": {"repository": repository, "tag": tag},
            "service": {"port": self.port},
            "http": {"port": self.http_port},
            "server": {
                "nodeSelector": {"kubernetes.io/hostname": node},
                "tolerations": [taint | {"operator": "Exists"}],
            },
        }
        return values, self.cluster.forward(self.port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # Pytest shows this only for a test that failed.
        print(f"--- the server's log\n{self.server_log()[-20_000:]}")
        self.cluster.remove_namespace(self.namespace, self.patience)

    def helm(self, *args: object) -> str:
        return helm(*args, f"--namespace={self.namespace}", kubeconfig=self.cluster.kubeconfig)

    def upgrade(self, values: Json | None = None) -> None:
        """Installs it if need be. `values` replace the earlier ones."""
        flags = []
        for number, content in enumerate((self._own_values, values or {})):
            file = self.cluster.folder / f"values-{self.port}-{number}.json"
            file.write_text(json.dumps(content))
            flags.append(f"--values={file}")
        self.helm("upgrade", "--install", self.name, CHART, *flags)

    @property
    def token(self) -> str:
        return self.cluster.token(self.namespace, self.name)

    @property
    def jobs(self) -> Path:
        """The host's folder behind the jobs' claim."""
        return self.cluster.volume(self.namespace, f"{self.name}-jobs")

    def wait_ready(self) -> None:
        """Until a pod of the latest values is ready. Fails early if its server keeps exiting."""

        def is_ready() -> bool:
            wanted, pod = self._stateful_set(), self._pod()
            is_current = (
                pod is not None
                and "deletionTimestamp" not in pod["metadata"]
                and wanted["status"].get("observedGeneration") == wanted["metadata"]["generation"]
                and wanted["status"]["updateRevision"]
                == pod["metadata"]["labels"]["controller-revision-hash"]
            )
            for status in pod["status"].get("containerStatuses", []) if is_current else []:
                exit_code = status.get("lastState", {}).get("terminated", {}).get("exitCode")
                assert exit_code != 1 or status["ready"], self.server_log()
                return status["ready"]
            return False

        wait_until(is_ready, self.patience)

    def wait_gone(self) -> None:
        wait_until(lambda: self._pod() is None)

    def cli(self, *args: object) -> str:
        """Runs `trainshed` in the server's pod, as `kubectl exec` would."""
        result = self.cluster.exec(self.namespace, self.pod, "trainshed", *args)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def login(self, shed: Shed, user: str, *flags: object) -> None:
        """Adds a user, and sends all of the shed's commands to this server as them."""
        self.wait_ready()
        code = shlex.split(self.cli("user", "add", user, *flags))[-1]
        shed.env |= {"TRAINSHED_SERVER": self.address, "TRAINSHED_TOKEN": code}

    def kill_server(self) -> None:
        """SIGKILL. Returns once the kubelet has started another in the same pod."""

        def restarts() -> int:
            return self._pod()["status"]["containerStatuses"][0]["restartCount"]

        before = restarts()
        self.cluster.kill(self.namespace, self.pod)
        wait_until(lambda: restarts() > before)

    def server_log(self) -> str:
        """Of the latest pod."""
        return self.cluster.logs(self.namespace, self.pod)

    def _stateful_set(self) -> Json | None:
        path = f"/apis/apps/v1/namespaces/{self.namespace}/statefulsets/{self.name}"
        return self.cluster.api.find(path)

    def _pod(self) -> Json | None:
        return self.cluster.api.find(path_of("pods", self.namespace, self.pod))
