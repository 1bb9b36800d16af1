"""The Helm chart, with all of its pods on a real node."""

from cluster import Release
from cluster.api import path_of
from cluster.kubelet import STATIC_CLASS

from container_host import PATIENCE
from harness import Json
from node import NODE_PORT, Node


class NodeRelease(Release):
    """With `nfs`, the jobs' volume is an NFS export. Otherwise it is a local one."""

    patience = PATIENCE

    def __init__(self, node: Node, values: Json | None = None, nfs: bool = False) -> None:
        self.node = node
        self._nfs = nfs
        super().__init__(node.cluster, values)
        node.name_service(self.namespace, self.name)
        self._service = path_of("services", self.namespace, self.name)
        port = {"op": "replace", "path": "/spec/ports/0/nodePort", "value": NODE_PORT}
        self.cluster.api.patch(self._service, [port], "json")

    def close(self) -> None:
        # The next release needs its port.
        self.cluster.api.delete(self._service)
        super().close()

    def _make_room(self) -> tuple[Json, str]:
        self.state_folder = self.node.add_local_volume(self.namespace, f"{self.name}-state")
        claim = f"{self.name}-jobs"
        if self._nfs:
            self.node.add_nfs_volume(self.namespace, claim)
        else:
            self.node.add_local_volume(self.namespace, claim)
        values = {
            # Left to itself a kubelet would pull this tag, and the guest has no registry.
            "image": {"tag": "latest"},
            "service": {"type": "NodePort"},
            "persistence": {kind: {"storageClass": STATIC_CLASS} for kind in ("state", "jobs")},
        }
        return values, self.node.address_of(NODE_PORT)

    def wait_ready(self) -> None:
        super().wait_ready()
        rules = "iptables --table nat --list-rules"
        address = self._pod()["status"]["podIP"]
        self.node.wait_until(f"{rules} | grep -F 'to-destination {address}:'")

    def cli(self, *args: object) -> str:
        command = " ".join(map(str, ("trainshed", *args)))
        return self.node.exec(self.namespace, self.pod, "server", command)

    def server_log(self) -> str:
        return self.node.container_log(self.namespace, self.pod, "server")
