"""Stands in for the kubelet of every node, and for whatever provisions volumes."""

import http
import signal
import subprocess
import threading
from pathlib import Path

from cluster.api import Api, ApiError
from cluster.container import Image
from cluster.network import Network, make_network
from cluster.pod import LEAST_GRACE_SECONDS, Pod
from harness import Json

# A claim of this storage class waits for a volume that the test makes.
STATIC_CLASS = "static"


class Kubelet:
    def __init__(self, api: Api, folder: Path) -> None:
        self._api = api
        self._folder = folder
        self._images: dict[str, Image] = {}
        self._lock = threading.Lock()
        self._pods_by_node: dict[str, dict[str, Pod]] = {}
        self._networks: dict[str, Network] = {}
        # The latest of each name, even once it is gone.
        self._named: dict[tuple[str, str], Pod] = {}
        for loop in (self._run_pods, self._provision_claims):
            threading.Thread(target=loop, daemon=True).start()

    def add_image(self, name: str, image: Image) -> None:
        self._images[name] = image

    def add_node(self, node: Json, own_network: bool) -> None:
        name = node["metadata"]["name"]
        with self._lock:
            self._networks[name] = make_network() if own_network else Network()
            self._pods_by_node[name] = {}
        self._api.post("/api/v1/nodes", node)

    def power_off(self, name: str) -> None:
        with self._lock:
            self._networks[name].cut()
            for pod in self._pods_by_node.pop(name, {}).values():
                pod.abandon(0)

    def remove_node(self, name: str) -> None:
        self.power_off(name)
        self._api.delete(f"/api/v1/nodes/{name}")

    def logs(self, namespace: str, pod: str, container: str | None) -> str:
        found = self._named.get((namespace, pod))
        if found is None or not found.log(container).exists():
            return ""
        return found.log(container).read_text(errors="replace")

    def exec(
        self, namespace: str, pod: str, command: list[str]
    ) -> subprocess.CompletedProcess[str]:
        return self._named[namespace, pod].container(None).exec(command)

    def kill(self, namespace: str, pod: str) -> None:
        self._named[namespace, pod].container(None).send(signal.SIGKILL)

    def evict(self, namespace: str, pod: str) -> None:
        self._named[namespace, pod].evict()

    def renew_volumes(self, namespace: str, pod: str) -> None:
        self._named[namespace, pod].inputs.prepare_volumes()

    def _run_pods(self) -> None:
        for pod, gone in self._api.follow("/api/v1/pods", fieldSelector="spec.nodeName!="):
            with self._lock:
                self._observe(pod, gone)

    def _observe(self, pod: Json, gone: bool) -> None:
        metadata = pod["metadata"]
        uid = metadata["uid"]
        pods = self._pods_by_node.get(pod["spec"]["nodeName"])
        if pods is None:
            return
        if gone:
            if uid in pods:
                pods.pop(uid).abandon(LEAST_GRACE_SECONDS)
            return
        if uid not in pods:
            key = metadata["namespace"], metadata["name"]
            folder = self._folder / "pods" / "_".join((*key, uid))
            network = self._networks[pod["spec"]["nodeName"]]
            pods[uid] = self._named[key] = Pod(self._api, pod, self._images, folder, network)
        if "deletionTimestamp" in metadata:
            pods[uid].delete(max(metadata["deletionGracePeriodSeconds"], LEAST_GRACE_SECONDS))

    def _provision_claims(self) -> None:
        for claim, gone in self._api.follow("/api/v1/persistentvolumeclaims"):
            metadata, spec = claim["metadata"], claim["spec"]
            folder = self._folder / "volumes" / metadata["uid"]
            if gone or "volumeName" in spec or folder.exists():
                continue
            if spec.get("storageClassName") == STATIC_CLASS:
                continue
            folder.mkdir(parents=True)
            volume = {
                "accessModes": spec["accessModes"],
                "capacity": spec["resources"]["requests"],
                "storageClassName": spec.get("storageClassName", ""),
                "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
                "hostPath": {"path": str(folder)},
            }
            name = {"name": f"pvc-{metadata['uid']}"}
            try:
                self._api.post("/api/v1/persistentvolumes", {"metadata": name, "spec": volume})
            except ApiError as error:
                if error.code != http.HTTPStatus.CONFLICT:
                    raise
