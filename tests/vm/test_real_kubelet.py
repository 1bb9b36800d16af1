"""The Helm chart on a real node, whose kubelet and kernel do the killing."""

import itertools
import json
from pathlib import Path

import pytest
from cluster import Cluster
from cluster.api import path_of

from container_host import MARKS, MEMORY_MIB, PATIENCE
from harness import LIVE_STATES, MIB, Shed, causes, dev, wait_until
from node import NAME, RESERVE_MIB, TAG, Node
from node_release import NodeRelease
from training import Training

pytestmark = MARKS

VALUES = {
    "jobs": {"memory": "128Mi", "pullTimeout": "3s"},
    # So that a node under pressure evicts only jobs.
    "server": {"priorityClassName": "system-cluster-critical"},
}
_users = itertools.count(1)


@pytest.fixture(scope="module")
def node(tmp_path_factory, archives):
    busybox = next(Path(dev("data", "vm")).glob("**/bin/busybox"))
    pause = archives.of_files("pause", {"/busybox": busybox}, "/busybox", "sleep", "inf")
    images = {"pause": pause, "trainshed": archives.server()}
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        node = Node(tmp_path_factory.mktemp("node"), cluster)
        try:
            node.wait_for_boot()
            node.join(images)
            yield node
        finally:
            node.close()


@pytest.fixture(scope="class")
def release(node):
    with NodeRelease(node, VALUES) as release:
        yield release


@pytest.fixture
def user(release, tmp_path):
    shed = Shed(tmp_path)
    release.login(shed, f"user{next(_users)}")
    yield shed
    print(release.server_log()[-4000:], release.node.logs())
    if live := [job["id"] for job in shed.json("list") if job["state"] in LIVE_STATES]:
        shed.cli("cancel", "--force", *live)
    wait_until(lambda: not release.cluster.pods(release.namespace, "trainshed/job"), PATIENCE)


def pod_name(release, job_id):
    [pod] = release.cluster.pods(release.namespace, f"trainshed/job={job_id}")
    return pod["metadata"]["name"]


def output_of(shed, script):
    return shed.cli("run", "--", "sh", "-ec", script, timeout=PATIENCE).stdout.decode()


class TestOnLocalVolumes:
    def test_a_job_is_confined_and_has_only_its_own_folders(self, user):
        (user.workdir / "data").write_text("sent\n")
        script = """
            cat data
            id -u
            grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status | cut -f 2
            cat /sys/fs/cgroup/memory.max
            stat -c %u /trainshed/job /trainshed/home /trainshed/cache | uniq
            test ! -e /var/run/secrets/kubernetes.io
            head -c 80M /dev/zero >/dev/shm/batch
            echo kept >~/note
            echo made >model
        """
        sent, uid, *confinement, limit, owner = output_of(user, script).split()
        assert (sent, uid, owner, int(limit)) == ("sent", "1000", "1000", 256 * MIB)
        assert confinement == ["0" * 16, "1", "2"]
        [job] = user.json("list")
        assert job["attempts"][0]["node"] == NAME
        user.cli("fetch", job["id"], "out")
        assert (user.workdir / "out/model").read_text() == "made\n"

        mounted = "grep -o '/trainshed-jobs[^ ]*' /proc/self/mountinfo"
        note, *folders = output_of(user, f"cat ~/note; {mounted}").split()
        assert note == "kept"
        assert len(folders) == 3
        assert "/trainshed-jobs" not in folders

    def test_a_job_that_the_kernel_kills_resumes_in_a_larger_pod(self, node, user):
        training = Training(node, user, hog_mib=400)
        training.wait_for_checkpoint("1")
        training.freeze_worker()
        training.take_memory()
        job = training.wait()
        assert causes(job) == ["host_oom", "none"]
        first, second = job["attempts"]
        assert "OOMKilled" in str(first["evidence"])
        assert "(hog)" in node.run("dmesg | grep 'Memory cgroup out of memory'")
        assert second["host_budget_bytes"] > first["host_budget_bytes"]
        assert training.last_checkpoint() == "12"

    def test_an_evicted_job_saves_and_resumes(self, node, release, user):
        training = Training(node, user)
        training.wait_for_checkpoint("1")
        node.cluster.evict(release.namespace, pod_name(release, training.id))
        job = training.wait()
        assert causes(job) == ["worker_lost", "none"]
        assert "Eviction API" in job["attempts"][0]["summary"]
        assert training.last_checkpoint() == "1+2"

    def test_a_job_outlives_its_servers_pod(self, node, release, user):
        training = Training(node, user)
        training.wait_for_checkpoint("1")
        # As the top of a restored volume may be. The kubelet then changes every file's mode.
        node.run(f"chown 0:0 {release.state_folder}; chmod 755 {release.state_folder}")
        node.cluster.api.delete(path_of("pods", release.namespace, release.pod))
        release.wait_ready()
        assert node.run(f"stat -c %a {release.state_folder}/state/format") == "660"
        assert user.cli("exec", training.id, "--", "id", "-u").stdout == b"1000\n"
        user.cli("cancel", training.id)
        assert causes(training.wait()) == ["cancelled"]
        user.cli("fetch", "--checkpoints", training.id, "saved")
        assert (user.workdir / "saved/n").read_text() == "1+"

    @pytest.mark.parametrize(
        ("image", "words"),
        [
            ("UPPER", "InvalidImageName"),
            ("127.0.0.1:1/missing:1", "connection refused"),
            (f"pause:{TAG}", "glibc 2.28"),
        ],
    )
    def test_a_bad_image_is_the_diagnosis(self, user, image, words):
        [attempt] = user.wait(user.submit(f"--image={image}", "--", "true"), PATIENCE)["attempts"]
        assert attempt["cause"] == "missing_dependency"
        assert words in json.dumps(attempt)

    def test_a_job_resumes_after_its_node_ran_short_of_memory(self, node, user):
        training = Training(node, user)
        training.wait_for_checkpoint("1")
        # An evicted pod has two seconds, which is too little for most jobs and their workers.
        user.wait_for(training.id, lambda job: job["attempts"][0]["host_bytes"], PATIENCE)
        training.freeze_worker()
        node.run("mkdir /ballast; mount -t tmpfs -o size=100% tmpfs /ballast")
        try:
            node.run(f"fallocate --length {MEMORY_MIB - RESERVE_MIB}M /ballast/file")
            job = user.wait_for(training.id, lambda job: len(job["attempts"]) > 1, PATIENCE)
        finally:
            node.run("umount /ballast")
        assert causes(job)[0] == "worker_lost"
        assert "low on resource: memory" in job["attempts"][0]["summary"]
        assert job["attempts"][0]["run_time"] > 0
        assert training.wait()["state"] == "succeeded"
        assert training.last_checkpoint().startswith("12")


def test_an_evicted_job_resumes_on_nfs_where_the_kubelet_is_nobody(node, tmp_path):
    with NodeRelease(node, VALUES, nfs=True) as release:
        shed = Shed(tmp_path)
        release.login(shed, "alice")
        assert "nfs4" in output_of(shed, "grep /trainshed/job /proc/mounts")
        training = Training(node, shed)
        training.wait_for_checkpoint("1")
        node.cluster.evict(release.namespace, pod_name(release, training.id))
        assert causes(training.wait()) == ["worker_lost", "none"]
        assert training.last_checkpoint() == "1+2"
