"""The Helm chart on a real control plane, with the real server in its pod."""

import re
import shutil
import ssl
import subprocess
import urllib.request

import pytest
import yaml
from cluster import Cluster, Release
from cluster.api import Api, path_of
from cluster.helm import CHART, helm

from harness import ROOT, Shed, wait_until

pytestmark = [pytest.mark.full, pytest.mark.release_only]

SMALL = {"jobs": {"memory": "256Mi"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_node("node")
        yield cluster


def rights(cluster, token, namespace):
    api = Api(cluster.address, cluster.ca_file, token)
    review = api.post(
        "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", {"spec": {"namespace": namespace}}
    )
    api.close()
    rules = review["status"]["resourceRules"]
    return {(name, verb) for rule in rules for name in rule["resources"] for verb in rule["verbs"]}


def test_the_server_gets_few_rights_and_none_in_other_namespaces(cluster):
    with Release(cluster) as release:
        anyones = rights(cluster, cluster.token(release.namespace, "default"), release.namespace)
        assert rights(cluster, release.token, release.namespace) - anyones == {
            *(("jobs", verb) for verb in ("create", "list", "watch", "delete")),
            *(("pods", verb) for verb in ("list", "watch", "delete")),
            *(("events", verb) for verb in ("list", "watch")),
            ("secrets", "create"),
        }
        assert rights(cluster, release.token, "kube-system") == anyones


def test_users_and_jobs_outlive_a_bad_upgrade_and_a_reinstall(cluster, tmp_path):
    shed = Shed(tmp_path)
    with Release(cluster, SMALL) as release:
        release.login(shed, "alice")
        job = shed.submit("--", "echo", "in a pod")
        assert shed.wait(job)["state"] == "succeeded"

        release.upgrade({"settings": {"retention": "soon"}})
        with pytest.raises(AssertionError, match=r"retention.*soon"):
            release.wait_ready()
        release.upgrade(SMALL | {"settings": {"retention": "7d"}})
        release.wait_ready()
        assert shed.logs(job).stdout == b"in a pod\n"

        release.helm("uninstall", release.name)
        release.wait_gone()
        release.upgrade(SMALL)
        release.wait_ready()
        assert shed.logs(job).stdout == b"in a pod\n"


def test_clients_and_workers_trust_the_operators_certificate(cluster, tmp_path):
    namespace = cluster.add_namespace()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=shed"
    names = f"subjectAltName=DNS:trainshed.{namespace}.svc,IP:127.0.0.1"
    openssl = [cluster.programs / "openssl", *request.split(), "-addext", names]
    subprocess.run([*openssl, "-keyout=key", "-out=crt"], cwd=tmp_path, check=True)
    certificate, key = (tmp_path / "crt").read_text(), (tmp_path / "key").read_text()
    files = {"tls.crt": certificate, "tls.key": key, "authority.pem": certificate}
    secret = {"metadata": {"name": "ours"}, "type": "kubernetes.io/tls", "stringData": files}
    cluster.api.post(path_of("secrets", namespace), secret)

    shed = Shed(tmp_path)
    tls = {"secretName": "ours", "caKey": "authority.pem"}
    values = SMALL | {"tls": tls, "http": {"expose": True}}
    with Release(cluster, values, namespace) as release:
        release.login(shed, "alice")
        shed.env["TRAINSHED_TOKEN"] = shed.env["TRAINSHED_TOKEN"].partition(".")[0]
        shed.env["TRAINSHED_CA_FILE"] = str(tmp_path / "crt")
        assert shed.cli("run", "--", "echo", "trusted").stdout == b"trusted\n"

        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cadata=certificate))
        browser = urllib.request.build_opener(trust, urllib.request.ProxyHandler({}))
        with browser.open(f"https://{cluster.forward(release.http_port)}/healthz") as response:
            assert response.status == 200


def test_copies_of_the_claims_restore_it_elsewhere(cluster, tmp_path):
    shed = Shed(tmp_path)
    # An account that the image does not have.
    values = SMALL | {"user": 2345}
    script = "cd $TRAINSHED_CHECKPOINT_DIR; cat saved || { id -u >saved; echo up; sleep 1000; }"
    namespace = cluster.add_namespace()
    with Release(cluster, values) as old:
        old.login(shed, "alice")
        job = shed.submit("--", "sh", "-c", script)
        shed.wait_for_output(job, "up\n")
        old.helm("uninstall", old.name)
        old.wait_gone()
        for name in ("state", "jobs"):
            spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
            claim = {"metadata": {"name": name}, "spec": spec}
            cluster.api.post(path_of("persistentvolumeclaims", namespace), claim)
            shutil.copytree(
                cluster.volume(old.namespace, f"{old.name}-{name}"),
                cluster.volume(namespace, name),
                symlinks=True,
                ignore=shutil.ignore_patterns("*.sock"),
                dirs_exist_ok=True,
            )

    claims = {name: {"existingClaim": name} for name in ("state", "jobs")}
    with Release(cluster, values | {"persistence": claims}, namespace) as new:
        new.wait_ready()
        shed.env["TRAINSHED_SERVER"] = new.address
        attempts = shed.wait(job)["attempts"]
        assert [attempt["cause"] for attempt in attempts] == ["worker_lost", "none"]
        assert shed.logs(job, "--attempt=2").stdout == b"2345\n"


def test_the_files_of_the_k3s_page_are_accepted(cluster, tmp_path):
    page = (ROOT / "docs/k3s.md").read_text()
    files = dict(re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL))
    namespace = cluster.add_namespace()
    volume, claim = yaml.safe_load_all(files["jobs.yaml"])
    cluster.api.post("/api/v1/persistentvolumes?fieldValidation=Strict", volume)
    claims = path_of("persistentvolumeclaims", namespace)
    cluster.api.post(f"{claims}?fieldValidation=Strict", claim)
    wait_until(lambda: cluster.api.get(f"{claims}/shared-jobs")["status"]["phase"] == "Bound")
    (tmp_path / "values.yaml").write_text(files["values.yaml"])
    # The stand-in for the kubelet has no NFS, so the pod is given no node.
    nowhere = "--set=server.nodeSelector.pool=none"
    flags = (f"--namespace={namespace}", f"--values={tmp_path}/values.yaml", nowhere)
    helm("install", "trainshed", CHART, *flags, kubeconfig=cluster.kubeconfig)
    [server] = cluster.api.items(f"/apis/apps/v1/namespaces/{namespace}/statefulsets")
    assert "--kube-claim=shared-jobs" in server["spec"]["template"]["spec"]["containers"][0]["args"]
    cluster.remove_namespace(namespace)
