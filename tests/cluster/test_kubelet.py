"""The stand-in for the kubelet does what the tests that stand on it take for granted."""

import pytest

from cluster import ApiError, Cluster
from cluster.api import Api, path_of
from harness import wait_until

pytestmark = [pytest.mark.full, pytest.mark.release_only]

HOLD = "trap 'exit 3' TERM; echo up; while :; do sleep 0.1; done"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_node("plain")
        cluster.add_node("gpu", resources={"nvidia.com/gpu": 1})
        cluster.add_image("base")
        yield cluster


class Pods:
    """One pod at a time, named `pod`, in a fresh namespace."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = cluster.add_namespace()
        self.key = (self.namespace, "pod")
        self.path = path_of("pods", *self.key)

    def add(self, kind, name, **body):
        self.cluster.api.post(path_of(kind, self.namespace), {"metadata": {"name": name}} | body)

    def start(self, script, pod=None, **container):
        main = {"name": "main", "image": "base", "command": ["sh", "-ec", script]} | container
        self.add("pods", "pod", spec={"restartPolicy": "Never", "containers": [main]} | (pod or {}))
        # So that its last status can be read after it has been deleted.
        self.cluster.api.patch(self.path, {"metadata": {"finalizers": ["test/keep"]}})

    def status(self):
        return self.cluster.api.get(self.path)["status"]

    def main(self):
        return self.status().get("containerStatuses", [{"state": {}}])[0]

    def end(self):
        wait_until(lambda: self.status()["phase"] in ("Succeeded", "Failed"))
        return self.main()["state"].get("terminated")

    def log(self):
        return self.cluster.logs(*self.key)

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log())

    def disruption(self):
        reasons = {item["type"]: item.get("reason") for item in self.status()["conditions"]}
        return reasons.get("DisruptionTarget")


@pytest.fixture
def pods(cluster):
    pods = Pods(cluster)
    yield pods
    cluster.api.patch(pods.path, {"metadata": {"finalizers": None}})
    cluster.remove_namespace(pods.namespace)


def test_a_pod_gets_what_its_spec_says_and_nothing_else(cluster, pods, tmp_path):
    pods.add("secrets", "secret", stringData={"key": "hidden"})
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    pods.add("persistentvolumeclaims", "claim", spec=claim)
    scratch = {"name": "scratch", "mountPath": "/scratch"}
    init = {"name": "init", "image": "base", "volumeMounts": [scratch]}
    pods.start(
        f"""
        echo $$$$ $(id -u) $(JOINED) "$(cat /scratch/note /secret/key | tr -d '\\n')"
        echo kept > /data/file
        echo done > /dev/termination-log
        test ! -e {tmp_path}
        if touch /file; then exit 1; fi 2>/dev/null
        """,
        pod={
            "securityContext": {"runAsUser": 1234},
            "initContainers": [init | {"command": ["sh", "-c", "echo first- > /scratch/note"]}],
            "volumes": [
                {"name": "scratch", "emptyDir": {}},
                {"name": "secret", "secret": {"secretName": "secret"}},
                {"name": "data", "persistentVolumeClaim": {"claimName": "claim"}},
            ],
        },
        env=[
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "secret", "key": "key"}}},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "JOINED", "value": "$(KEY)@$(NODE)"},
        ],
        resources={"limits": {"nvidia.com/gpu": 1}},
        securityContext={"readOnlyRootFilesystem": True},
        volumeMounts=[
            scratch,
            {"name": "secret", "mountPath": "/secret"},
            {"name": "data", "mountPath": "/data", "subPath": "a/b"},
        ],
    )
    ended = pods.end()
    assert pods.log() == "1 1234 hidden@gpu first-hidden\n"
    assert (ended["exitCode"], ended["message"], pods.status()["phase"]) == (
        0,
        "done\n",
        "Succeeded",
    )
    assert (cluster.volume(pods.namespace, "claim") / "a/b/file").read_text() == "kept\n"


def test_the_memory_limit_kills_the_whole_container(pods):
    # `tail` keeps all of a line that never ends.
    hog = "(head -c 200M /dev/zero; sleep 1000) | tail"
    pods.start(hog, resources={"limits": {"memory": "64Mi"}})
    ended = pods.end()
    assert (ended["reason"], ended["exitCode"]) == ("OOMKilled", 137)


def test_a_missing_program_is_a_start_error(pods):
    pods.start("", command=["/absent"])
    ended = pods.end()
    assert (ended["reason"], ended["exitCode"]) == ("StartError", 128)
    assert "/absent" in ended["message"]


def test_a_program_without_its_loader_is_a_plain_error(cluster, pods, tmp_path):
    (tmp_path / "program").write_text("#!/absent\n")
    (tmp_path / "program").chmod(0o755)
    cluster.add_image("unfit", {"/opt/own": tmp_path})
    pods.start("", image="unfit", command=["/opt/own/program"])
    ended = pods.end()
    assert (ended["reason"], ended["exitCode"]) == ("Error", 1)


def test_an_unknown_image_backs_off_until_it_is_there(cluster, pods):
    pods.start("true", image="late:1")
    wait_until(lambda: pods.main()["state"].get("waiting", {}).get("reason") == "ImagePullBackOff")
    cluster.add_image("late:1")
    assert pods.end()["exitCode"] == 0


def test_an_eviction_asks_the_pod_to_end(cluster, pods):
    pods.start(HOLD)
    pods.wait_for_log("up")
    cluster.evict(*pods.key)
    assert pods.end()["exitCode"] == 3
    assert pods.disruption() == "EvictionByEvictionAPI"


def test_a_deleted_pod_that_will_not_end_is_killed(cluster, pods):
    pods.start("echo up; sleep 1000")
    pods.wait_for_log("up")
    cluster.api.delete(pods.path, gracePeriodSeconds=1)
    assert pods.end()["exitCode"] == 137


def test_the_kubelets_own_eviction_leaves_a_failed_pod(cluster, pods):
    pods.start(HOLD)
    pods.wait_for_log("up")
    cluster.evict_for_pressure(*pods.key)
    pods.end()
    assert (pods.status()["phase"], pods.status()["reason"]) == ("Failed", "Evicted")
    assert pods.disruption() == "TerminationByKubelet"
    assert "waiting" in pods.main()["state"]
    assert pods.main()["lastState"]["terminated"]["reason"] == "ContainerStatusUnknown"


def test_probes_decide_readiness_and_a_killed_container_restarts(cluster, pods):
    probe = {"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1}
    pods.start(HOLD, pod={"restartPolicy": "Always"}, readinessProbe=probe)
    pods.wait_for_log("up")
    wait_until(lambda: "running" in pods.main()["state"])
    assert not pods.main()["ready"]
    assert cluster.exec(*pods.key, "touch", "/tmp/ready").returncode == 0
    wait_until(lambda: pods.main()["ready"])
    cluster.kill(*pods.key)
    wait_until(lambda: pods.main()["restartCount"] == 1)
    assert pods.main()["lastState"]["terminated"]["exitCode"] == 137
    assert not pods.main()["ready"]


def test_tokens_rotate_and_pods_outlive_the_api_server(cluster, pods):
    def client():
        token = cluster.exec(
            *pods.key, "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"
        )
        return Api(cluster.address, cluster.ca_file, token.stdout)

    def who(api):
        try:
            review = api.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        except ApiError as error:
            return error.code
        return review["status"]["userInfo"]["username"]

    pods.add("serviceaccounts", "own")
    pods.start(HOLD, pod={"serviceAccountName": "own"})
    pods.wait_for_log("up")
    old = client()
    assert who(old) == f"system:serviceaccount:{pods.namespace}:own"
    cluster.rotate_token(*pods.key)
    cluster.restart_api_server()
    assert (who(old), who(client())) == (401, f"system:serviceaccount:{pods.namespace}:own")
    cluster.evict(*pods.key)
    assert pods.end()["exitCode"] == 3
