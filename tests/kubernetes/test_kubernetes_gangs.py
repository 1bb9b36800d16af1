"""Jobs on several nodes: their start, their end, and the commands that know ranks."""

import fcntl
import subprocess
import sys

import pytest
from cluster import Release
from cluster.api import path_of
from pods import HOLD, in_pool, jobs_path, let_go, objects, shell, waits_for

from harness import HOG, ROOT, Shed, causes, wait_until

pytestmark = [pytest.mark.full, pytest.mark.release_only]

FOREVER = "while :; do sleep 0.1; done"


@pytest.fixture(scope="module")
def release(cluster):
    """Four nodes that take one pod each."""
    for number in range(4):
        pool = {"pool": "narrow"}
        cluster.add_node(f"narrow-{number}", labels=pool, resources={"pods": 1}, own_network=True)
    with Release(cluster, in_pool("narrow", gangTimeout="4s", pullTimeout="2s")) as one:
        yield one


def output(user, job_id, rank):
    return user.cli("logs", f"--rank={rank}", job_id).stdout.decode()


def run_python(user, *words):
    env = user.env | {"PYTHONPATH": str(ROOT / "client/python")}
    options = {"cwd": user.workdir, "env": env, "stdin": subprocess.DEVNULL}
    return subprocess.run([sys.executable, *words], stdout=subprocess.PIPE, check=True, **options)


def await_ranks(user, job_id, text, count=3):
    wait_until(lambda: all(text in output(user, job_id, rank) for rank in range(count)))


def pod_of_rank(release, job_id, rank):
    selector = f"trainshed/job={job_id},batch.kubernetes.io/job-completion-index={rank}"
    [pod] = release.cluster.pods(release.namespace, selector)
    return pod["metadata"]["name"]


def test_ranks_share_the_folder_and_each_has_its_own_log(release, user):
    (user.workdir / "data.txt").write_text("uploaded")
    script = f"""
        echo "$NODE_RANK of $PET_NNODES meets at $MASTER_ADDR and reads $(cat data.txt)"
        echo $NODE_RANK >$TRAINSHED_OUTPUT_DIR/part-$NODE_RANK
        exec 3>$TRAINSHED_OUTPUT_DIR/open-$NODE_RANK; echo half >&3; echo ready
        {HOLD}
    """
    job_id = user.submit("--nodes=3", *shell(script))
    await_ranks(user, job_id, "ready")
    address = user.cli("exec", job_id, "--", "printenv", "TRAINSHED_POD_IP").stdout.decode().strip()
    for rank in range(3):
        assert (
            output(user, job_id, rank)
            == f"{rank} of 3 meets at {address} and reads uploaded\nready\n"
        )
    for run in (user.cli, lambda *words: run_python(user, "-m", "trainshed", *words)):
        assert run("exec", "--rank", "2", job_id, "printenv", "NODE_RANK").stdout == b"2\n"
        assert run("logs", "--rank=1", "--tail=2", job_id).stdout.startswith(b"1 of 3")
    for command in (("logs",), ("stack",), ("exec",)):
        refusal = user.cli(*command, "--rank=3", job_id, check=False)
        assert b"has no rank 3" in refusal.stderr

    early = user.cli("fetch", job_id, "early", check=False)
    assert sorted(path.name for path in (user.workdir / "early").iterdir()) == [
        f"part-{rank}" for rank in range(3)
    ], early.stderr
    let_go(release, job_id)
    assert causes(user.wait(job_id)) == ["none"]
    user.cli("fetch", job_id, "late")
    assert len(list((user.workdir / "late").iterdir())) == 6


def test_ten_gangs_that_compete_for_four_nodes_all_finish(user):
    # Each rank waits for all of its gang, so a part that started alone would never end.
    meet = """
        touch here-$NODE_RANK
        until [ "$(ls here-* | wc -l)" = $TRAINSHED_NODES ]; do sleep 0.05; done
    """
    ids = [user.submit(f"--nodes={2 + number % 3}", *shell(meet)) for number in range(10)]
    for job_id in ids:
        assert causes(user.wait(job_id, timeout=240)) == ["none"]


def test_a_gang_that_is_partly_placed_runs_nothing_and_gives_its_nodes_back(release, user):
    holders = [user.submit(*shell(f"echo up; {HOLD}")) for _ in range(2)]
    for holder in holders:
        user.wait_for_output(holder, "up")
    gang = user.submit("--nodes=3", "--retries=0", *shell("echo ran"))
    assert "of 3 is waiting for a node" in waits_for(user, gang, "waiting for a node: ")
    # Both free nodes are the gang's for now.
    assert causes(user.wait(user.submit("true"))) == ["none"]
    assert [output(user, gang, rank) for rank in range(3)] == ["", "", ""]
    let_go(release, holders[0])
    assert causes(user.wait(gang)) == ["none"]
    assert [output(user, gang, rank) for rank in range(3)] == ["ran\n"] * 3


def test_a_gang_that_can_never_fit_holds_up_none_that_can(user):
    huge = user.submit("--nodes=5", "true")
    waits_for(user, huge, "waiting for a node: ")
    assert causes(user.wait(user.submit("--nodes=4", "true"))) == ["none"]
    user.cli("cancel", huge)
    assert user.wait(huge)["state"] == "cancelled"


def test_one_failure_ends_ranks_that_ignore_sigterm_without_their_grace(user):
    script = f"""
        trap '' TERM
        [ $NODE_RANK = 2 ] || {{ touch up-$NODE_RANK; {FOREVER}; }}
        until [ -e up-0 -a -e up-1 ]; do sleep 0.05; done
        echo "no such luck" >&2; exit 3
    """
    result = user.cli("run", "--nodes=3", "--stop-grace=1h", *shell(script), check=False)
    assert result.returncode == 3
    assert b"\nno such luck\n" in result.stderr
    [attempt] = user.json("list")[0]["attempts"]
    assert [rank["cause"] for rank in attempt["ranks"]] == ["cancelled", "cancelled", "user_error"]


def test_silent_ranks_are_not_hung_while_one_speaks(user):
    script = """
        [ $NODE_RANK = 1 ] || { until [ -e done ]; do sleep 0.1; done; exit; }
        for beat in $(seq 30); do echo $beat; sleep 0.2; done; touch done
    """
    job = user.wait(user.submit("--nodes=3", "--hang-timeout=2s", *shell(script)))
    assert causes(job) == ["none"]


def test_an_eviction_gives_every_rank_time_to_save(release, user):
    script = f"""
        cd $TRAINSHED_CHECKPOINT_DIR
        [ $TRAINSHED_ATTEMPT = 1 ] || exec cat shard-0 shard-1 shard-2
        trap 'echo $NODE_RANK >shard-$NODE_RANK; exit 1' TERM
        echo up; {FOREVER}
    """
    job_id = user.submit("--nodes=3", *shell(script))
    await_ranks(user, job_id, "up")
    release.cluster.evict(release.namespace, pod_of_rank(release, job_id, 2))
    job = user.wait(job_id)
    assert causes(job) == ["worker_lost", "none"]
    assert job["attempts"][0]["summary"].startswith("Rank 2 on node narrow-")
    assert "evicted" in job["attempts"][0]["summary"]
    assert output(user, job_id, 0) == "up\n0\n1\n2\n"


def test_the_fullest_rank_sizes_the_retry_and_similar_jobs(user):
    script = shell(f"[ $NODE_RANK = 0 ] || {HOG} --hold 0.5 300")
    job = user.wait(user.submit("--nodes=2", *script))
    assert causes(job) == ["host_oom", "none"]
    assert job["attempts"][0]["failed_rank"] == 1
    last = job["attempts"][1]
    assert last["ranks"][0]["peak_host_bytes"] < 50 << 20 < 300 << 20 < last["peak_host_bytes"]
    again = user.wait(user.submit("--nodes=2", *script))
    assert causes(again) == ["none"]
    assert again["attempts"][0]["host_budget_source"] == "learned"


def test_what_another_rank_saves_counts_as_progress_and_resume_keeps_the_nodes(user):
    script = """
        cd $TRAINSHED_CHECKPOINT_DIR
        [ $NODE_RANK = 1 ] || { until [ -e done ]; do sleep 0.05; done; exit; }
        step=$(($(cat step.ckpt || echo 0) + 1)); echo $step >step.ckpt; echo step $step
        [ $step -gt 3 ] || kill -SEGV $$
        [ $step -gt 4 ] || exit 1
        touch done
    """
    job = user.wait(user.submit("--nodes=2", "--retries=2", *shell(script)))
    assert causes(job) == ["native_crash"] * 3 + ["user_error"]
    assert [attempt["made_progress"] for attempt in job["attempts"]] == [False, True, True, True]
    resumed = user.wait(user.cli("resume", job["id"]).stdout.decode().strip())
    assert causes(resumed) == ["none"]
    assert output(user, resumed["id"], 1) == "step 5\n"


def test_a_rank_that_outlives_its_pod_keeps_the_next_attempt_waiting(release, user):
    job_id = user.submit("--nodes=2", *shell(f"echo up $TRAINSHED_ATTEMPT; {HOLD}"))
    await_ranks(user, job_id, "up 1", count=2)
    with (release.jobs / job_id / "ranks-lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        release.cluster.kill(release.namespace, pod_of_rank(release, job_id, 1))
        waits_for(user, job_id, "waiting for a rank of an earlier attempt to end")
        assert "up 2" not in output(user, job_id, 0) + output(user, job_id, 1)
    let_go(release, job_id)
    assert causes(user.wait(job_id)) == ["worker_lost", "none"]


def test_a_function_returns_rank_zeros_value_and_raises_the_failed_ranks_error(user):
    program = """
import os, trainshed
def work(fails):
    if os.environ["RANK"] == fails:
        raise KeyError("of rank " + fails)
    return os.environ["RANK"]
client = trainshed.connect()
print(client.submit(work, args=["none"], nodes=2).result())
try:
    client.submit(work, args=["1"], nodes=2).result()
except trainshed.JobFailed as failure:
    print(repr(failure.__cause__), failure.status.last_attempt.failed_rank)
"""
    assert run_python(user, "-c", program).stdout == b"0\nKeyError('of rank 1') 1\n"


def test_a_pod_that_is_deleted_before_its_dead_node_starts_it_is_not_waited_for(cluster, tmp_path):
    for name in ("alive", "dead"):
        cluster.add_node(name, labels={"pool": "frail"}, resources={"pods": 1})
    cluster.power_off("dead")
    with Release(cluster, in_pool("frail")) as release:
        user = Shed(tmp_path)
        release.login(user, "ann")
        job_id = user.submit("--nodes=2", "true")
        waits_for(user, job_id, "to start on node dead")
        cluster.add_node("relief", labels={"pool": "frail"}, resources={"pods": 1})
        # As Kubernetes does with the pods of a node that it has not heard from for minutes.
        [pod] = (p for p in cluster.pods(release.namespace) if p["spec"].get("nodeName") == "dead")
        cluster.api.delete(path_of("pods", release.namespace, pod["metadata"]["name"]))
        assert causes(user.wait(job_id)) == ["worker_lost", "none"]
        cluster.api.delete(
            path_of("pods", release.namespace, pod["metadata"]["name"]), gracePeriodSeconds=0
        )


def test_an_image_that_cannot_be_pulled_fails_the_gang(user):
    job = user.wait(user.submit("--nodes=2", "--image=nowhere/none:1", "true"))
    assert causes(job) == ["missing_dependency"]


def test_kueue_is_given_one_job_for_all_pods_and_may_hold_it(cluster, tmp_path):
    """Kueue itself is not run: the test suspends and admits the Job, as Kueue documents it."""
    queue = "kueue.x-k8s.io/queue-name"
    values = in_pool("usual", gangTimeout="2s")
    values["jobs"]["podTemplate"]["metadata"] = {"labels": {queue: "vision"}}
    with Release(cluster, values) as release:
        user = Shed(tmp_path)
        release.login(user, "ann")
        # In the place of its webhook, this keeps pods from being made until the Job is suspended.
        quotas = path_of("resourcequotas", release.namespace)
        cluster.api.post(quotas, {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}})
        job_id = user.submit("--nodes=3", "true")
        [job] = wait_until(lambda: cluster.api.items(jobs_path(release)))
        assert job["metadata"]["labels"][queue] == "vision"
        assert queue not in job["spec"]["template"]["metadata"]["labels"]
        assert job["spec"]["parallelism"] == 3
        path = f"{jobs_path(release)}/{job['metadata']['name']}"
        cluster.api.patch(path, {"spec": {"suspend": True}}, "merge")
        cluster.api.delete(f"{quotas}/none")
        waits_for(user, job_id, "waiting for Kueue to admit it from the queue vision")
        # A job that passes meanwhile shows that time has, and the gang keeps its place.
        user.cli("run", "sleep", "3")
        cluster.api.patch(path, {"spec": {"suspend": False}}, "merge")
        assert causes(user.wait(job_id)) == ["none"]
        wait_until(lambda: not objects(release))
