"""Jobs as pods: what they get, and what follows each way that a pod can end."""

import json
import os
import re
import subprocess
import sys

import pytest
from cluster import Release
from cluster.api import path_of
from cluster.release import build_libraries
from pods import HOLD, in_pool, let_go, name_of, objects, pod_of, shell, waits_for

from harness import HOG, MIB, ROOT, Shed, causes, wait_until
from kernel_driver import SEGFAULT, Notebook, install_kernel

pytestmark = [pytest.mark.full, pytest.mark.release_only]

# Each attempt adds its number to the checkpoint, and prints what that then holds.
COUNT = 'cd "$TRAINSHED_CHECKPOINT_DIR"; printf $TRAINSHED_ATTEMPT >> n; echo "saved $(cat n)"'


def checkpoint_of(user, job_id, *flags):
    user.cli("fetch", "--checkpoints", *flags, job_id, "../saved")
    return (user.workdir / "../saved/n").read_text()


def test_a_job_runs_in_its_image_and_its_secrets_stay_out_of_the_cluster(cluster, release, user):
    cluster.add_image("theirs:1", build_libraries(), {"FROM_IMAGE": "yes"})
    (user.workdir / "data").write_text("sent")
    script = f"""
        echo "$FROM_IMAGE $PASSWORD $(cat data) $1"; echo made > model; echo kept > ~/cache
        {HOLD}
    """
    flags = ("--image=theirs:1", "--env=PASSWORD=hunter2hunter2", "--cpus=3", '--name="$(HOME)')
    job_id = user.submit(*flags, *shell(script), "sh", b"$(HOME) \xe9")
    user.wait_for_output(job_id, b"yes hunter2hunter2 sent $(HOME) \xe9\n")
    pod = pod_of(release, job_id)
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "3", "memory": "384Mi"},
        "limits": {"memory": "384Mi"},
    }
    made = objects(release)
    assert len(made) == 3
    assert "hunter2" not in json.dumps(made)
    let_go(release, job_id)
    job = user.wait(job_id)
    assert causes(job) == ["none"]
    assert job["attempts"][0]["node"] == pod["spec"]["nodeName"]
    user.cli("fetch", job_id, "out")
    assert (user.workdir / "out/model").read_text() == "made\n"
    assert user.cli("run", *shell("cat ~/cache")).stdout == b"kept\n"
    user.cli("remove", job_id)
    assert not (release.jobs / job_id).exists()


def test_a_failed_job_is_mended_and_resumed_in_another_pod(user):
    script = user.workdir / "train.sh"
    script.write_text(f"echo best > best.pt; {COUNT}; exit 3")
    first = user.wait(user.submit("--", "sh", "train.sh"))
    assert causes(first) == ["user_error"]
    assert checkpoint_of(user, first["id"]) == "1"
    script.write_text(f"cat best.pt; {COUNT}")
    second = user.cli("resume", first["id"], "--memory=128M").stdout.decode().strip()
    assert causes(user.wait(second)) == ["none"]
    assert user.logs(second).stdout == b"best\nsaved 11\n"
    assert user.cli("remove", first["id"], check=False).returncode == 125


def test_a_job_mounts_a_data_folder_that_only_its_pod_has(cluster, tmp_path):
    container = {"name": "job", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    spec = {"volumes": [{"name": "data", "configMap": {"name": "data"}}], "containers": [container]}
    values = in_pool("usual", spec) | {"settings": {"data-folder": ["data=/data"]}}
    shed = Shed(tmp_path)
    with Release(cluster, values) as release:
        data = {"metadata": {"name": "data"}, "data": {"labels": "cat dog"}}
        cluster.api.post(path_of("configmaps", release.namespace), data)
        release.login(shed, "alice")
        assert shed.cli("run", "--mount=data:sets", "--", "cat", "sets/labels").stdout == b"cat dog"


def test_the_installed_worker_and_trainer_need_only_the_c_library(cluster, tree, tmp_path):
    cluster.add_image(
        "installed:1", {"/opt/shed": tree}, {"PATH": "/opt/shed/bin:/usr/bin"}, user=1000
    )
    cluster.add_image("bare:1")
    values = in_pool("usual", image="bare:1") | {"image": {"repository": "installed", "tag": "1"}}
    shed = Shed(tmp_path)
    with Release(cluster, values) as release:
        release.login(shed, "alice")
        assert shed.cli("run", *shell("test ! -e /opt/shed && echo bare")).stdout == b"bare\n"
        fit(shed)


def make_model_and_data(shed):
    make = """
import keras, numpy as np
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.1), "mse")
model.save("model.keras")
x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
np.save("x.npy", x)
np.save("y.npy", x.sum(axis=1, keepdims=True))
"""
    env = shed.env | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", make], cwd=shed.workdir, env=env, check=True)


def fit(shed):
    make_model_and_data(shed)
    data = ("model.keras", "--x=x.npy", "--y=y.npy")
    shed.cli("fit", *data, "--epochs=5", "--output=out.keras", "--history=history.json")
    assert json.loads((shed.workdir / "history.json").read_text())["history"]["loss"][-1] < 1e-3
    assert (shed.workdir / "out.keras").exists()


def test_fit_trains_in_a_pod(user):
    fit(user)
    assert user.json("list")[0]["attempts"][0]["host_budget_source"] == "planned"


def test_fit_checks_its_files_in_a_pod_that_has_the_jobs_mounts(cluster, tmp_path):
    shed = Shed(tmp_path)
    make_model_and_data(shed)
    (tmp_path / "sets").mkdir()
    for name in ("x.npy", "y.npy"):
        (shed.workdir / name).rename(tmp_path / "sets" / name)
    container = {"name": "job", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    volume = {"name": "data", "hostPath": {"path": str(tmp_path / "sets")}}
    values = in_pool("usual", {"containers": [container], "volumes": [volume]})
    with Release(
        cluster, values | {"settings": {"data-folder": ["data=/data"]}}, security="privileged"
    ) as release:
        release.login(shed, "alice")
        command = ("fit", "--mount=data:sets", "model.keras", "--x=sets/x.npy")
        trained = shed.cli(*command, "--y=sets/y.npy", "--output=out.keras")
        assert b"least_host" not in trained.stdout + trained.stderr
        [attempt] = shed.json("list")[0]["attempts"]
        assert attempt["host_budget_source"] == "planned"
        for flags, words in (
            (["--y=sets/none.npy"], b"none.npy"),
            (["--y=sets/y.npy", "--memory=2M"], b"to train on one example at a time"),
        ):
            refused = shed.cli(*command, *flags, "--output=other.keras", check=False)
            assert refused.returncode != 0
            assert words in refused.stderr


def test_fit_falls_back_to_keras_when_the_pod_finds_a_layer_that_the_trainer_lacks(user):
    program = """
import keras, numpy as np, trainshed
layers = [keras.Input((4,)), keras.layers.Dense(1, kernel_constraint="non_neg")]
model = keras.Sequential(layers)
model.compile("sgd", "mse")
data = np.ones((8, 4), "float32"), np.ones((8, 1), "float32")
print(list(trainshed.fit(model, *data, verbose=0, memory="2G").history))
"""
    env = user.env | {"KERAS_BACKEND": "jax", "PYTHONPATH": str(ROOT / "client/python")}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=user.workdir, env=env, capture_output=True, check=False
    )
    assert done.stdout == b"['loss']\n", done.stderr
    assert re.search(b"training with Keras itself.*kernel_constraint", done.stderr)
    assert [job["state"] for job in user.json("list")] == ["succeeded"]


def test_fit_with_a_callback_drives_the_trainer_in_its_pod(user):
    program = """
import keras, numpy as np, trainshed
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
data = np.ones((8, 4), "float32"), np.ones((8, 1), "float32")
stop = keras.callbacks.EarlyStopping("loss", min_delta=100)
trainshed.fit(model, *data, epochs=5, callbacks=[stop], verbose=0, engine="native")
print(stop.stopped_epoch)
"""
    env = user.env | {"KERAS_BACKEND": "jax", "PYTHONPATH": str(ROOT / "client/python")}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=user.workdir, env=env, capture_output=True, check=False
    )
    assert done.stdout == b"1\n", done.stderr


def test_a_kernel_keeps_its_variables_through_a_crash_and_an_eviction(cluster, release, user):
    install_kernel(user, "--memory=1G")
    notebook = Notebook(user)
    try:
        notebook.ok("import socket; numbers = [1, 2]")
        assert notebook.run("socket.gethostname()").value.startswith("'trainshed-")
        assert "native_crash" in notebook.run(SEGFAULT).error
        assert notebook.run("numbers").value == "[1, 2]"
        job = user.status(notebook.job_id)
        cell = notebook.start("import time; print('busy', flush=True); time.sleep(600)")
        notebook.wait_until(lambda: cell.stdout)
        cluster.evict(release.namespace, name_of(release, job["id"], len(job["attempts"])))
        assert "worker_lost" in notebook.finish(cell).error
        assert notebook.run("numbers").value == "[1, 2]"
    finally:
        notebook.close()


@pytest.mark.parametrize("killer", ["worker", "kernel"])
def test_an_oom_resumes_from_the_checkpoint_in_a_larger_pod(user, killer):
    # A stopped worker is one that a fast allocation has outrun.
    outrun = "[ $TRAINSHED_ATTEMPT = 1 ] && kill -STOP $PPID"
    size = 400 if killer == "kernel" else 300
    script = f"{COUNT}; {outrun if killer == 'kernel' else ':'}; {HOG} --hold 1 {size}"
    job_id = user.submit(*shell(script))
    job = user.wait(job_id)
    first, last = job["attempts"][0], job["attempts"][-1]
    assert job["state"] == "succeeded"
    assert set(causes(job)[:-1]) == {"host_oom"}
    assert ("OOMKilled" in str(first["evidence"])) == (killer == "kernel")
    assert checkpoint_of(user, job_id, "--attempt=1") == "1"
    assert last["host_budget_bytes"] > size * MIB > first["host_budget_bytes"]
    assert b"saved 12" in user.logs(job_id).stdout

    # The next similar job asks at once for what this one was measured to need.
    if killer == "worker":
        [again] = user.wait(user.submit(*shell(script)))["attempts"]
        assert again["host_budget_source"] == "learned"
        assert size * MIB < again["host_budget_bytes"] < 1.5 * size * MIB


def test_a_declared_size_is_never_raised(user):
    job = user.wait(user.submit("--memory=64M", "--", HOG, "--hold", 60, 100))
    assert causes(job) == ["host_oom"]
    assert "hard cap" in job["attempts"][0]["recovery"]


@pytest.mark.parametrize(
    ("how", "words"),
    [("evict", "Eviction API"), ("evict_for_pressure", "low on resource"), ("kill", "status 137")],
)
def test_a_pod_that_is_taken_away_resumes_from_the_checkpoint(cluster, release, user, how, words):
    script = f"""
        trap 'printf + >> n; exit 0' TERM
        {COUNT}
        while [ $TRAINSHED_ATTEMPT = 1 ]; do sleep 0.1; done
    """
    job_id = user.submit(*shell(script))
    user.wait_for_output(job_id, "saved 1")
    getattr(cluster, how)(release.namespace, name_of(release, job_id))
    job = user.wait(job_id)
    assert causes(job) == ["worker_lost", "none"]
    assert words in job["attempts"][0]["summary"]
    assert checkpoint_of(user, job_id, "--attempt=1") in ("1", "1+")
    # Only a drain is sure to leave the job time to save.
    expected = {"evict": [b"1+2"], "kill": [b"12"]}.get(how, [b"12", b"1+2"])
    assert user.logs(job_id).stdout.split()[-1] in expected


def test_the_next_attempt_waits_for_a_pod_that_was_deleted_by_force(cluster, release, user):
    script = """
        trap '' TERM
        cd "$TRAINSHED_CHECKPOINT_DIR"
        flock -n alone sh -c 'echo alone; while [ $TRAINSHED_ATTEMPT = 1 ]; do sleep 1; done'
    """
    job_id = user.submit(*shell(script))
    user.wait_for_output(job_id, "alone")
    path = path_of("pods", release.namespace, name_of(release, job_id))
    cluster.api.patch(path, {"metadata": {"finalizers": None}})
    cluster.api.delete(path, gracePeriodSeconds=0)
    assert causes(user.wait(job_id)) == ["worker_lost", "none"]


def test_a_second_pod_of_one_attempt_does_not_run_the_command(cluster, release, user):
    job_id = user.submit(*shell(f"{COUNT}; {HOLD}"))
    user.wait_for_output(job_id, "saved 1")
    # As on a volume that has no locks.
    (release.jobs / job_id / "lock").unlink()
    twin = {"metadata": {"name": "twin"}, "spec": pod_of(release, job_id)["spec"]}
    pods = path_of("pods", release.namespace)
    cluster.api.post(pods, twin)
    wait_until(lambda: cluster.api.get(f"{pods}/twin")["status"]["phase"] == "Succeeded")
    assert "another pod has this attempt" in cluster.logs(release.namespace, "twin")
    let_go(release, job_id)
    assert causes(user.wait(job_id)) == ["none"]
    assert (release.jobs / job_id / "checkpoints/n").read_text() == "1"


def test_a_cancel_gives_a_running_job_its_grace(user):
    job_id = user.submit(*shell(f"trap 'echo saving; exit 0' TERM; echo running; {HOLD}"))
    user.wait_for_output(job_id, "running")
    user.cli("cancel", job_id)
    assert causes(user.wait(job_id)) == ["cancelled"]
    assert user.logs(job_id).stdout == b"running\nsaving\n"


def test_unschedulable_pods_say_why_and_hold_back_no_one_else(cluster, release, user, tmp_path):
    ids = [user.submit("--memory=40G", "--", "true") for _ in range(3)]
    assert "waiting for a node: 0/" in waits_for(user, ids[0], "Insufficient memory")
    waits_for(user, ids[2], "its owner has 2 pods waiting for a node")
    other = Shed(tmp_path / "other")
    release.login(other, "other")
    assert other.cli("run", "--", "echo", "passed").stdout == b"passed\n"

    user.cli("cancel", ids[0])
    assert causes(user.wait(ids[0])) == ["cancelled"]
    cluster.add_node("large", memory="64Gi", labels={"pool": "usual"})
    for job_id in ids[1:]:
        assert [attempt["node"] for attempt in user.wait(job_id)["attempts"]] == ["large"]
    refused = user.cli("submit", "--memory=65G", "--", "true", check=False)
    assert b"at most 64 GiB (the server's --kube-max-memory)" in refused.stderr


def test_a_bad_image_is_the_diagnosis(user):
    ids = [user.submit(f"--image={image}", "--", "true") for image in ("missing:1", "UPPER")]
    for job_id, words in zip(ids, ("not found", "InvalidImageName"), strict=True):
        [attempt] = user.wait(job_id)["attempts"]
        assert attempt["cause"] == "missing_dependency"
        assert "could not be pulled" in attempt["summary"]
        assert words in attempt["evidence"][0]
    refused = user.cli("submit", '--image=a" b', "--", "true", check=False)
    assert b"is not the name of an image" in refused.stderr


def test_an_image_without_glibc_is_the_diagnosis(cluster, user, tmp_path):
    (tmp_path / "nothing").mkdir()
    cluster.add_image("alpine:3", {os.path.realpath("/lib64"): tmp_path / "nothing"})
    [attempt] = user.wait(user.submit("--image=alpine:3", "--", "true"))["attempts"]
    assert attempt["cause"] == "missing_dependency"
    assert "glibc 2.28" in attempt["advice"]


def test_what_keeps_a_pod_from_starting_is_the_wait_reason(cluster, tmp_path):
    spec = {"volumes": [{"name": "data", "configMap": {"name": "later"}}]}
    shed = Shed(tmp_path)
    with Release(cluster, in_pool("usual", {"nodeSelectr": {}}, pullTimeout="0")) as release:
        release.login(shed, "alice")
        job_id = shed.submit("--image=later:1", "--", "true")
        waits_for(shed, job_id, 'unknown field "spec.template.spec.nodeSelectr"')

        quotas = path_of("resourcequotas", release.namespace)
        quota = {"metadata": {"name": "few"}, "spec": {"hard": {"pods": "1"}}}
        cluster.api.post(quotas, quota)
        release.upgrade(in_pool("usual", spec, pullTimeout="0"))
        release.wait_ready()
        waits_for(shed, job_id, "exceeded quota: few")
        cluster.api.delete(f"{quotas}/few")
        waits_for(shed, job_id, 'configmap "later" not found')
        cluster.api.post(path_of("configmaps", release.namespace), {"metadata": {"name": "later"}})
        waits_for(shed, job_id, "waiting for the image later:1")
        cluster.add_image("later:1", build_libraries())
        assert causes(shed.wait(job_id)) == ["none"]
