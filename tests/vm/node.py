"""A guest that joins the test cluster with a real kubelet, containerd, runc and kube-proxy."""

import json
import os
import shlex
import subprocess
import urllib.parse
from pathlib import Path

from cluster import Cluster
from cluster.api import path_of
from cluster.control_plane import API_NAME, API_PORT, kubeconfig
from cluster.kubelet import STATIC_CLASS

from container_host import ADDRESS, OUTSIDE, PATIENCE, ContainerHost
from harness import Json, dev, wait_until

NAME = "guest"
# The test reaches a Service with this node port at `address_of(NODE_PORT)`.
NODE_PORT = 30411
# With less than this available, the kubelet evicts pods.
RESERVE_MIB = 1000
TAG = "test"

_POD_NETWORK = "10.244.0.0/24"
_KUBECONFIG = "/etc/kubernetes/kubeconfig"
_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/pause:{TAG}"
cni.bin_dir = "/usr/lib/cni"
"""
_CNI = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": _POD_NETWORK},
        }
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    # Its own API is open, but only inside the guest.
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "evictionHard": {"memory.available": f"{RESERVE_MIB}Mi"},
    "runtimeRequestTimeout": "10m",
}


class Node(ContainerHost):
    def __init__(self, folder: Path, cluster: Cluster) -> None:
        super().__init__(folder, inward=[NODE_PORT], outward={API_PORT: cluster.address})
        self.cluster = cluster
        # The cluster's own controllers leave this out: the stand-in's pods are on loopback, which
        # no EndpointSlice may name.
        with (folder / "endpoints.log").open("wb") as log:
            self._endpoints = subprocess.Popen(
                [
                    cluster.programs / "kube-controller-manager",
                    f"--kubeconfig={cluster.kubeconfig}",
                    "--controllers=endpointslice-controller",
                    "--leader-elect=false",
                    "--secure-port=0",
                ],
                env={"PATH": os.environ["PATH"]},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def join(self, images: dict[str, Path]) -> None:
        """Each archive's image becomes NAME:TAG. One of them must be `pause`."""
        self.write("/etc/containerd/config.toml", _CONTAINERD)
        self.write("/etc/cni/net.d/pods.conflist", json.dumps(_CNI))
        self.start("containerd")
        programs = Path(dev("exec", "node", "sh", "-c", "command -v kubelet")).parent
        for program in ("kubelet", "kube-proxy"):
            self.install(programs / program, f"/usr/local/bin/{program}")
        self.wait_until("ctr version")
        for name, archive in images.items():
            self.pipe(archive, "ctr --namespace k8s.io images import -")
            # Kubernetes always pulls an image whose tag is `latest`.
            known = f"docker.io/library/{name}"
            self.run(f"ctr --namespace k8s.io images tag {known}:latest {known}:{TAG}")

        self._lead_to_api()
        self.write("/etc/kubernetes/kubelet.json", json.dumps(_KUBELET))
        common = f"--kubeconfig={_KUBECONFIG}"
        self.start("kubelet", f"{common} --config=/etc/kubernetes/kubelet.json --node-ip={ADDRESS}")
        wait_until(lambda: self.has_condition("Ready"), PATIENCE)
        self.start("kube-proxy", f"{common} --cluster-cidr={_POD_NETWORK}")
        self.run("mkdir /etc/services.d; sysctl net.ipv4.ip_forward=1")
        self.start("dnsmasq", "--no-daemon --no-resolv --address=/#/ --hostsdir=/etc/services.d")
        self.wait_until("iptables --table nat --list-rules | grep default/kubernetes")

    def has_condition(self, kind: str) -> bool:
        node = self.cluster.api.find(f"/api/v1/nodes/{NAME}") or {}
        conditions = node.get("status", {}).get("conditions", [])
        return any((each["type"], each["status"]) == (kind, "True") for each in conditions)

    def name_service(self, namespace: str, name: str) -> None:
        """Does for one Service what a cluster's DNS does for all."""
        address = self.cluster.api.get(path_of("services", namespace, name))["spec"]["clusterIP"]
        record = f"{address} {name}.{namespace}.svc.cluster.local\n"
        self.write(f"/etc/services.d/{name}.{namespace}", record)

    def add_local_volume(self, namespace: str, claim: str) -> str:
        """As a new disk: root owns it, and the kubelet gives it to a pod's fsGroup."""
        folder = f"/volumes/{namespace}/{claim}"
        self.run(f"mkdir -p {folder}")
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}
        affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
        self._add_volume(namespace, claim, {"local": {"path": folder}, "nodeAffinity": affinity})
        return folder

    def add_nfs_volume(self, namespace: str, claim: str) -> None:
        """As NFS provisioners make one: open to all, since the kubelet applies no fsGroup."""
        folder = f"/volumes/{namespace}/{claim}"
        self.run(f"""
            install -d -m 777 {folder}
            exportfs -o rw,no_subtree_check,root_squash {ADDRESS}:{folder}
            if ! pidof rpc.mountd; then
              mount -t nfsd nfsd /proc/fs/nfsd
              rpc.mountd --no-nfs-version 3
              rpc.nfsd --no-nfs-version 3 --grace-time 10
            fi
        """)
        self._add_volume(namespace, claim, {"nfs": {"server": ADDRESS, "path": folder}})

    def exec(self, namespace: str, pod: str, container: str, command: str) -> str:
        """As `kubectl exec`, for which the API would need a way to this node."""
        query = urllib.parse.urlencode({"cmd": command})
        url = shlex.quote(f"https://127.0.0.1:10250/run/{namespace}/{pod}/{container}?{query}")
        return self.run(f"curl --silent --insecure --fail-with-body --request POST {url}")

    def container_log(self, namespace: str, pod: str, container: str) -> str:
        return self.attempt(f"cat /var/log/pods/{namespace}_{pod}_*/{container}/*.log")[1]

    def close(self) -> None:
        self._endpoints.kill()
        self._endpoints.wait()
        super().close()

    def _lead_to_api(self) -> None:
        ca_file = Path("/etc/kubernetes/ca.crt")
        self.install(self.cluster.ca_file, str(ca_file))
        token = json.loads(self.cluster.kubeconfig.read_text())["users"][0]["user"]["token"]
        self.write(_KUBECONFIG, kubeconfig(f"{API_NAME}:{API_PORT}", ca_file, token))
        self.run(f"""
            echo {OUTSIDE} {API_NAME} >>/etc/hosts
            iptables --table nat --append POSTROUTING --destination {OUTSIDE} --jump MASQUERADE
        """)
        service = {"name": "kubernetes", "labels": {"kubernetes.io/service-name": "kubernetes"}}
        endpoints = {
            "metadata": service,
            "addressType": "IPv4",
            "endpoints": [{"addresses": [OUTSIDE]}],
            "ports": [{"name": "https", "port": API_PORT}],
        }
        slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
        self.cluster.api.post(slices, endpoints)

    def _add_volume(self, namespace: str, claim: str, source: Json) -> None:
        spec = {
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "capacity": {"storage": "1Ti"},
            "storageClassName": STATIC_CLASS,
            "claimRef": {"namespace": namespace, "name": claim},
        }
        volume = {"metadata": {"name": f"{namespace}-{claim}"}, "spec": spec | source}
        self.cluster.api.post("/api/v1/persistentvolumes", volume)
