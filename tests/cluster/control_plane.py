"""etcd and Kubernetes' own three programs. Their ports are fixed: the network is theirs alone."""

import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

from cluster.api import Api, ApiError
from harness import TIMEOUT, wait_until

API_HOST = "127.0.0.1"
API_PORT = 6443
# The API's Service, which only a real node routes.
API_NAME = "kubernetes.default.svc"
_API_SERVICE_HOST = "10.96.0.1"
_ETCD_PORT = 2379
# Without the one that watches nodes' heartbeats, a node stays Ready however busy the machine is.
_CONTROLLERS = (
    "disruption-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "persistentvolume-binder-controller",
    "persistentvolumeclaim-protection-controller",
    "pod-garbage-collector-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "statefulset-controller",
    "taint-eviction-controller",
    "ttl-after-finished-controller",
)


def kubeconfig(address: str, ca_file: Path, token: str) -> str:
    cluster = {"server": f"https://{address}", "certificate-authority": str(ca_file)}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
    )


class ControlPlane:
    """Nothing stops its programs: they end with the PID namespace."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._programs: dict[str, subprocess.Popen[bytes]] = {}
        self.ca_file = folder / "api.crt"
        self.admin_token = secrets.token_hex(16)
        self._start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls=http://127.0.0.1:{_ETCD_PORT}",
            f"--advertise-client-urls=http://127.0.0.1:{_ETCD_PORT}",
            "--listen-peer-urls=http://127.0.0.1:2380",
            "--unsafe-no-fsync",
        )
        self._make_credentials()
        self.api = Api(f"{API_HOST}:{API_PORT}", self.ca_file, self.admin_token)
        self._wait_for_port(_ETCD_PORT)
        self._start_api_server()
        client = [
            f"--kubeconfig={folder}/inside.kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ]
        self._start("kube-scheduler", *client)
        self._start(
            "kube-controller-manager",
            *client,
            f"--controllers={','.join(_CONTROLLERS)}",
            f"--root-ca-file={self.ca_file}",
            f"--flex-volume-plugin-dir={folder}/plugins",
            "--pvclaimbinder-sync-period=1s",
        )

    def restart_api_server(self) -> None:
        old = self._programs.pop("kube-apiserver")
        old.kill()
        old.wait()
        self._start_api_server()

    def _make_credentials(self) -> None:
        (self._folder / "tokens.csv").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        (self._folder / "inside.kubeconfig").write_text(
            kubeconfig(f"{API_HOST}:{API_PORT}", self.ca_file, self.admin_token)
        )
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=api"
        names = f"subjectAltName=IP:{API_HOST},IP:{_API_SERVICE_HOST},DNS:{API_NAME}"
        subprocess.run(
            ["openssl", *request.split(), "-addext", names, "-keyout=api.key", "-out=api.crt"],
            cwd=self._folder,
            check=True,
            capture_output=True,
        )

    def _start_api_server(self) -> None:
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{_ETCD_PORT}",
            f"--bind-address={API_HOST}",
            f"--advertise-address={API_HOST}",
            f"--secure-port={API_PORT}",
            # Which would refuse a loopback address.
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--tls-cert-file={self.ca_file}",
            f"--tls-private-key-file={self._folder}/api.key",
            f"--token-auth-file={self._folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://{API_NAME}",
            f"--service-account-key-file={self.ca_file}",
            f"--service-account-signing-key-file={self._folder}/api.key",
            # The strictest that a real cluster may be about owner references.
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--enable-priority-and-fairness=false",
        )
        self._wait_for_port(API_PORT)
        wait_until(self._is_ready, 3 * TIMEOUT)

    def _start(self, name: str, *flags: str) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self._programs[name] = subprocess.Popen(
                [name, *flags],
                # Memory is cheaper than the time that collecting it takes.
                env={"PATH": os.environ["PATH"], "GOGC": "400"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _check_programs(self) -> None:
        for name, process in self._programs.items():
            if process.poll() is not None:
                log = (self._folder / f"{name}.log").read_text(errors="replace")
                raise RuntimeError(f"{name} exited with {process.returncode}:\n{log[-3000:]}")

    def _wait_for_port(self, port: int) -> None:
        def is_open() -> bool:
            self._check_programs()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(is_open, 3 * TIMEOUT)

    def _is_ready(self) -> bool:
        self._check_programs()
        try:
            self.api.get("/readyz")
        except ApiError:
            return False
        return True
