"""What a pod's containers start with, from its spec alone: volumes, variables and command lines."""

import base64
import math
import os
import re
import tempfile
from fractions import Fraction
from pathlib import Path

from cluster.api import Api, path_of
from cluster.container import Image, Launch, Mount
from cluster.control_plane import API_HOST, API_PORT
from cluster.network import Network
from harness import Json

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SCALES = {"m": Fraction(1, 1000)}
_SCALES |= {name: 1000**power for power, name in enumerate("kMGTPE", 1)}
_SCALES |= {f"{name}i": 1024**power for power, name in enumerate("KMGTPE", 1)}


class NotReadyError(Exception):
    """The spec cannot be met now. A kubelet says why, and tries again."""


def quantity(text: str) -> Fraction:
    number, scale = re.fullmatch(r"(.*?)(m|[kMGTPE]|[KMGTPE]i)?", text).groups()
    return Fraction(number) * _SCALES.get(scale, 1)


def _expand(text: str, variables: dict[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", value, text)


def _publish(folder: Path, files: dict[str, bytes], mode: int) -> None:
    """Replaces all the files at once, by the same links as a kubelet's."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in files.items():
        (version / name).parent.mkdir(parents=True, exist_ok=True)
        (version / name).write_bytes(content)
        (version / name).chmod(mode)
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")
    for entry in version.iterdir():
        if not (folder / entry.name).is_symlink():
            (folder / entry.name).symlink_to(f"..data/{entry.name}")


class PodInputs:
    def __init__(self, api: Api, pod: Json, folder: Path, network: Network) -> None:
        self._api = api
        self.network = network
        self._pod = pod
        self._spec = pod["spec"]
        self._namespace = pod["metadata"]["namespace"]
        self._folder = folder
        self._volumes: dict[str, Mount] = {}

    def prepare_volumes(self) -> None:
        """Calling it again renews the files in them, and so the token."""
        for volume in self._spec.get("volumes", []):
            self._volumes[volume["name"]] = self._prepare(volume)
        own = f"{self.network.address} {self._hostname}"
        lines = ["127.0.0.1 localhost", own, *self._service_hosts()]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")

    def termination_log(self, container: Json) -> Path:
        return self._folder / f"{container['name']}.termination"

    def launch(self, container: Json, image: Image) -> Launch:
        security = self._spec.get("securityContext", {}) | container.get("securityContext", {})
        uid = security.get("runAsUser", image.user)
        if uid == 0 and security.get("runAsNonRoot"):
            raise NotReadyError("container has runAsNonRoot and image will run as root")
        variables = self._variables(container)
        program = [_expand(word, variables) for word in container.get("command", [])]
        arguments = [_expand(word, variables) for word in container.get("args", [])]
        # As in a real image, only root and the image's own user have an account.
        homes = {image.user: "/home/user", 0: "/root"}
        passwd = self._folder / f"{container['name']}.passwd"
        passwd.write_text(
            "".join(f"{Path(home).name}:x:{n}:{n}::{home}:/bin/sh\n" for n, home in homes.items())
        )
        self.termination_log(container).write_bytes(b"")
        defaults = {"PATH": DEFAULT_PATH, "HOME": homes.get(uid, "/"), "HOSTNAME": self._hostname}
        return Launch(
            command=(program or image.entrypoint) + arguments,
            env=defaults | image.env | variables,
            folder=container.get("workingDir", "/"),
            hostname=self._hostname,
            uid=uid,
            gid=security.get("runAsGroup", uid if uid in homes else 0),
            mounts=[
                *(Mount(source, target) for target, source in image.files.items()),
                Mount(self._folder / "hosts", "/etc/hosts"),
                Mount(passwd, "/etc/passwd"),
                Mount(self.termination_log(container), container["terminationMessagePath"], False),
                *(self._mount(mount, variables) for mount in container.get("volumeMounts", [])),
            ],
            read_only_root=security.get("readOnlyRootFilesystem", False),
            enter=self.network.enter,
        )

    @property
    def _hostname(self) -> str:
        return self._spec.get("hostname", self._pod["metadata"]["name"][:63])

    def _service_hosts(self) -> list[str]:
        """Stands in for DNS. Every Service leads to the cluster's own network."""
        lines = []
        for service in self._api.items(path_of("services", self._namespace)):
            name = service["metadata"]["name"]
            hosts = [name]
            if service["spec"].get("clusterIP") == "None":
                selector = ",".join(map("=".join, service["spec"].get("selector", {}).items()))
                pods = self._api.items(path_of("pods", self._namespace), labelSelector=selector)
                members = (pod["spec"] for pod in pods if pod["spec"].get("subdomain") == name)
                hosts += [f"{spec['hostname']}.{name}" for spec in members if "hostname" in spec]
            for host in hosts:
                full = f"{host}.{self._namespace}"
                names = f"{host} {full} {full}.svc {full}.svc.cluster.local"
                lines.append(f"{self.network.services} {names}")
        return lines

    def _mount(self, mount: Json, variables: dict[str, str]) -> Mount:
        volume = self._volumes[mount["name"]]
        below = mount.get("subPath") or _expand(mount.get("subPathExpr", ""), variables)
        source = volume.source / below
        if not source.exists():
            source.mkdir(parents=True, exist_ok=True)
        return Mount(source, mount["mountPath"], volume.read_only or mount.get("readOnly", False))

    def _prepare(self, volume: Json) -> Mount:
        [(kind, source)] = (item for item in volume.items() if item[0] != "name")
        if kind == "hostPath":
            return Mount(Path(source["path"]), "", read_only=False)
        if kind == "persistentVolumeClaim":
            claim = self._read("persistentvolumeclaims", source["claimName"])
            bound = self._api.get(f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
            return Mount(Path(bound["spec"]["hostPath"]["path"]), "", source.get("readOnly", False))
        folder = self._folder / "volumes" / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        if kind != "emptyDir":
            files = {}
            for part in source["sources"] if kind == "projected" else [{kind: source}]:
                files |= self._files(*part.copy().popitem())
            _publish(folder, files, source["defaultMode"])
        return Mount(folder, "", read_only=kind != "emptyDir")

    def _files(self, kind: str, source: Json) -> dict[str, bytes]:
        if kind == "serviceAccountToken":
            return {source["path"]: self._token(source).encode()}
        if kind == "downwardAPI":
            items = source["items"]
            return {item["path"]: self._field(item["fieldRef"]).encode() for item in items}
        if kind not in ("secret", "configMap"):
            raise NotReadyError(f"the stand-in for the kubelet has no {kind} volumes")
        data = self._data(kind, source)
        if "items" not in source:
            return data
        wanted = {item["key"]: item["path"] for item in source["items"]}
        if (missing := wanted.keys() - data.keys()) and not source.get("optional"):
            raise NotReadyError(f"references non-existent {kind} key: {min(missing)}")
        return {path: data[key] for key, path in wanted.items() if key in data}

    def _token(self, source: Json) -> str:
        owner = {key: self._pod["metadata"][key] for key in ("name", "uid")}
        request = {
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod"} | owner,
            "audiences": [source["audience"]] if "audience" in source else [],
            "expirationSeconds": source["expirationSeconds"],
        }
        path = path_of(
            "serviceaccounts", self._namespace, self._spec["serviceAccountName"], "token"
        )
        return self._api.post(path, {"spec": request})["status"]["token"]

    def _read(self, kind: str, name: str, optional: bool = False) -> Json:
        found = self._api.find(path_of(kind, self._namespace, name))
        if found is None and not optional:
            raise NotReadyError(f'{kind[:-1]} "{name}" not found')
        return found or {}

    def _data(self, kind: str, source: Json) -> dict[str, bytes]:
        name = source.get("secretName") or source["name"]
        found = self._read(f"{kind.lower()}s", name, source.get("optional", False))
        decode = base64.b64decode if kind == "secret" else str.encode
        return {key: decode(value) for key, value in found.get("data", {}).items()}

    def _field(self, reference: Json) -> str:
        if reference["fieldPath"].startswith("status."):
            return self.network.address
        if keyed := re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", reference["fieldPath"]):
            return self._pod["metadata"].get(keyed[1], {}).get(keyed[2], "")
        part, name = reference["fieldPath"].split(".")
        return self._pod[part][name]

    def _variables(self, container: Json) -> dict[str, str]:
        variables = {"KUBERNETES_SERVICE_HOST": API_HOST, "KUBERNETES_SERVICE_PORT": str(API_PORT)}
        for source in container.get("envFrom", []):
            kind = "secret" if "secretRef" in source else "configMap"
            for key, value in self._data(kind, source[f"{kind}Ref"]).items():
                variables[source.get("prefix", "") + key] = os.fsdecode(value)
        for entry in container.get("env", []):
            if "valueFrom" not in entry:
                variables[entry["name"]] = _expand(entry.get("value", ""), variables)
            elif (
                value := self._value(container, *entry["valueFrom"].copy().popitem())
            ) is not None:
                variables[entry["name"]] = value
        if any("\0" in value for value in variables.values()):
            raise NotReadyError("invalid environment variable: contains nul byte")
        return variables

    def _value(self, container: Json, kind: str, source: Json) -> str | None:
        if kind == "fieldRef":
            return self._field(source)
        if kind == "resourceFieldRef":
            side, name = source["resource"].split(".", 1)
            amount = quantity(container["resources"].get(side, {}).get(name, "0"))
            return str(math.ceil(amount / (quantity(source.get("divisor", "1")) or 1)))
        data = self._data(kind.removesuffix("KeyRef"), source)
        if source["key"] in data:
            return os.fsdecode(data[source["key"]])
        if source.get("optional"):
            return None
        raise NotReadyError(f"couldn't find key {source['key']} in {source['name']}")
