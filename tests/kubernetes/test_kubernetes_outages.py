"""The server and Kubernetes' API, each without the other."""

import collections

import pytest
from cluster import Release
from cluster.api import path_of
from pods import HOLD, OURS, in_pool, jobs_path, let_go, name_of, objects, pod_of, shell

from harness import Shed, causes, wait_until

pytestmark = [pytest.mark.full, pytest.mark.release_only]


def hold(shed):
    job_id = shed.submit(*shell(f"echo before; {HOLD}; echo after"))
    shed.wait_for_output(job_id, "before")
    return job_id


def test_a_new_server_adopts_its_pods_and_removes_strays(cluster, release, user):
    running, finishing, losing = hold(user), hold(user), hold(user)
    pod = pod_of(release, running)
    api = cluster.api
    stateful_set = f"/apis/apps/v1/namespaces/{release.namespace}/statefulsets/{release.name}"
    api.patch(stateful_set, {"spec": {"replicas": 0}})
    release.wait_gone()

    let_go(release, finishing)
    lost = pod_of(release, losing)["metadata"]
    api.delete(f"{jobs_path(release)}/{lost['labels']['trainshed/name']}")
    cluster.kill(release.namespace, lost["name"])
    wait_until(lambda: not api.find(path_of("pods", release.namespace, lost["name"])))
    for name, server in (("stray", pod["metadata"]["labels"][OURS]), ("foreign", "another")):
        container = {"name": "job", "image": "none"}
        spec = {"containers": [container], "restartPolicy": "Never"}
        job = {"suspend": True, "template": {"spec": spec}}
        metadata = {"name": name, "labels": {OURS: server}}
        api.post(jobs_path(release), {"metadata": metadata, "spec": job})

    api.patch(stateful_set, {"spec": {"replicas": 1}})
    release.wait_ready()
    assert causes(user.wait(finishing)) == ["none"]
    assert pod_of(release, running)["metadata"]["uid"] == pod["metadata"]["uid"]
    let_go(release, running)
    let_go(release, losing)
    assert causes(user.wait(running)) == ["none"]
    assert causes(user.wait(losing)) == ["worker_lost", "none"]
    for job_id in (running, finishing):
        assert user.logs(job_id).stdout == b"before\nafter\n"
    wait_until(lambda: not api.find(f"{jobs_path(release)}/stray"))
    api.delete(f"{jobs_path(release)}/foreign")


def test_what_happens_while_no_watch_is_open_is_not_missed(cluster, release, user):
    running, killed = hold(user), hold(user)
    pod = name_of(release, killed)
    # Without this right the server cannot open another watch, once the restart has broken them.
    role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{release.namespace}/roles/trainshed"
    rules = cluster.api.get(role)["rules"]
    cluster.api.patch(role, {"rules": []})
    cluster.restart_api_server()
    waiting = user.submit("--", "true")
    user.wait_for(waiting, lambda job: "is forbidden" in job["wait_reason"])
    cluster.api.delete(path_of("pods", release.namespace, pod))
    wait_until(lambda: not cluster.api.find(path_of("pods", release.namespace, pod)))
    # Silence is not death.
    assert len(user.status(killed)["attempts"]) == 1

    cluster.api.patch(role, {"rules": rules})
    for job_id in (running, killed):
        let_go(release, job_id)
    assert causes(user.wait(waiting)) == causes(user.wait(running)) == ["none"]
    assert causes(user.wait(killed)) == ["worker_lost", "none"]


def test_the_server_goes_on_with_a_new_token(cluster, release, user):
    def refuses(token):
        review = {"spec": {"token": token}}
        answer = cluster.api.post("/apis/authentication.k8s.io/v1/tokenreviews", review)
        return not answer["status"].get("authenticated")

    file = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    old = cluster.exec(release.namespace, release.pod, "cat", file).stdout
    assert not refuses(old)
    started = user.json("server", "status")["start_time"]
    cluster.rotate_token(release.namespace, release.pod)
    wait_until(lambda: refuses(old))
    assert user.cli("run", "--", "echo", "ran").stdout == b"ran\n"
    assert user.json("server", "status")["start_time"] == started


def test_a_job_on_a_node_that_is_removed_goes_on_elsewhere(cluster, tmp_path):
    cluster.add_node("doomed", labels={"pool": "fragile"})
    shed = Shed(tmp_path)
    with Release(cluster, in_pool("fragile")) as release:
        release.login(shed, "alice")
        job_id = hold(shed)
        cluster.add_node("spare", labels={"pool": "fragile"})
        cluster.remove_node("doomed")
        shed.wait_for(job_id, lambda job: len(job["attempts"]) == 2, timeout=300)
        let_go(release, job_id)
        job = shed.wait(job_id)
        assert causes(job) == ["worker_lost", "none"]
        assert [attempt["node"] for attempt in job["attempts"]] == ["doomed", "spare"]


def test_a_sweeps_preemptible_pod_makes_way_for_one_that_finds_no_node(cluster, tmp_path):
    cluster.add_node("tight", memory="512Mi", labels={"pool": "tight"})
    shed = Shed(tmp_path)
    with Release(cluster, in_pool("tight")) as release:
        release.login(shed, "alice")
        script = shell(f'echo "run $A"; {HOLD}')
        shed.cli("sweep", "--grid=a=7", "--env=A={a}", "--preemptible", "--retries=0", *script)
        [low] = (run["id"] for run in shed.json("list", "--group=g1"))
        shed.wait_for_output(low, "run 7")
        shed.cli("suspend", "g1")
        shed.wait_for_remark(low, "is suspended")
        shed.cli("continue", "g1")
        assert causes(shed.wait(shed.submit("--priority=1", "--", "true"))) == ["none"]
        let_go(release, low)
        assert causes(shed.wait(low)) == ["preempted", "none"]


@pytest.mark.timeout(1800)
def test_200_jobs_over_20_nodes_each_end_once_across_a_restart(cluster, tmp_path):
    nodes = {f"many-{number}" for number in range(20)}
    for node in nodes:
        cluster.add_node(node, cpu="1", labels={"pool": "many"})
    shed = Shed(tmp_path)
    script = "echo $TRAINSHED_JOB_ID >> ~/runs; until [ -e ~/go ]; do sleep 0.5; done; echo done"
    with Release(cluster, in_pool("many")) as release:
        release.login(shed, "alice")
        ids = [shed.submit("--cpus=1", *shell(script)) for _ in range(200)]
        [runs] = wait_until(lambda: list(release.jobs.glob("homes/*/runs")))
        # A kubelet whose root is squashed, as on NFS, must still be able to reach a home.
        assert (release.jobs / "homes").stat().st_mode & 0o777 == 0o711
        wait_until(lambda: len(runs.read_text().split()) == len(nodes))
        runs.with_name("go").touch()
        wait_until(lambda: len(runs.read_text().split()) >= 60, timeout=600)
        release.kill_server()
        release.wait_ready()
        shed.cli("wait", *ids, timeout=1200)

        jobs = [shed.status(job_id) for job_id in ids]
        assert all(causes(job) == ["none"] for job in jobs)
        assert collections.Counter(runs.read_text().split()) == collections.Counter(ids)
        assert {job["attempts"][0]["node"] for job in jobs} == nodes
        assert all(shed.logs(job_id).stdout == b"done\n" for job_id in ids)
        wait_until(lambda: not objects(release))
