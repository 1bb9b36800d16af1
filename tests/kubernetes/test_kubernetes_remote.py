"""Reaching into pods, and what jobs there share through their owner's cache."""

import sys

import pytest
from cluster import Release
from pods import in_pool, shell

from harness import Shed, causes, wait_until
from package_index import Index
from remote_project import PACKAGE, PACKAGE_SOURCE, work_through_a_project

pytestmark = [pytest.mark.full, pytest.mark.release_only]


def with_index(folder):
    """A pod's spec in which uv finds the project's package."""
    index = Index(folder)
    index.add(PACKAGE, source=PACKAGE_SOURCE)
    variables = [{"name": k, "value": v} for k, v in index.variables("/index").items()]
    mounts = [{"name": "index", "mountPath": "/index"}]
    return {
        "containers": [{"name": "job", "env": variables, "volumeMounts": mounts}],
        "volumes": [{"name": "index", "hostPath": {"path": str(folder)}}],
    }


def test_a_project_is_prepared_trained_watched_and_debugged_in_pods(cluster, tmp_path):
    values = in_pool("usual", with_index(tmp_path / "index"))
    user = Shed(tmp_path)
    with Release(cluster, values, security="privileged") as release:
        release.login(user, "alice")
        try:
            work_through_a_project(user, lambda: (release.kill_server(), release.wait_ready()))
        finally:
            user.close_clients()
        assert len(list(release.jobs.glob("caches/*/env-*/trainshed-whole"))) == 1


def test_an_environment_is_made_in_a_pod_that_has_no_gpu(cluster, tmp_path):
    cluster.add_node("no-gpu-yet", labels={"pool": "late"})
    values = in_pool("late", with_index(tmp_path / "index"), gpus="nvidia", gpuMemory="16Gi")
    user = Shed(tmp_path)
    with Release(cluster, values, security="privileged") as release:
        release.login(user, "alice")
        job = user.submit("--gpus=1", f"--pip={PACKAGE}", PACKAGE)
        user.wait_for(job, lambda job: "Insufficient nvidia.com/gpu" in job["wait_reason"])
        assert f"+ {PACKAGE}".encode() in user.logs(job).stderr
        cluster.add_node("late-gpu", resources={"nvidia.com/gpu": 1}, labels={"pool": "late"})
        assert causes(user.wait(job)) == ["none"]
        assert user.logs(job).stdout == b"1.0\n"


def test_piped_input_reaches_a_pod_and_the_next_one(user):
    script = "[ $TRAINSHED_ATTEMPT = 2 ] || { read -r line; kill -SEGV $$; }; cat"
    assert user.cli("run", *shell(script), input=b"a\nb\n").stdout == b"a\nb\n"


def test_a_pod_of_its_own_posts_a_jobs_end(user):
    # All pods of this cluster share one loopback.
    receiver = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port)
server.handle_request()
"""
    listening = user.submit(sys.executable, "-c", receiver)
    port = int(user.wait_for_output(listening, "\n"))
    job = user.submit(f"--notify=http://127.0.0.1:{port}/hook", "true")
    user.wait_for_output(listening, f"Job {job} succeeded.")
    wait_until(lambda: user.status(job)["notification"] == "sent")
