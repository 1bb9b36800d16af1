"""The --kube-* settings, and a server whose cluster does not answer. These need no cluster."""

import socket

import pytest
from cluster.scripted_api import server_flags
from pods import waits_for

from harness import causes


@pytest.fixture
def flags(shed, tmp_path):
    """Of an API on a port of the test's own, where nothing listens."""
    (tmp_path / "empty").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield server_flags(shed, closed.getsockname()[1], tmp_path / "empty", tmp_path / "empty")


def test_a_setting_that_cannot_work_is_refused_by_name(shed, flags):
    (shed.workdir / "pod.yaml").write_text("spec: {}\n")
    refusals = {
        "--kube-gpus=nvidia": "needs --kube-gpu-memory",
        "--kube-gpus=intel": "is not none, nvidia, amd",
        "--kube-gpu-sharing=hami": "needs --kube-gpus nvidia",
        "--kube-template=pod.yaml": "--kube-template: it must be JSON",
        "--kube-token=missing": "--kube-token: cannot open",
        "--kube-namespace=../other": "is not a Kubernetes name",
        "--kube-api=http://127.0.0.1:1": "is not https://HOST",
        "--kube-image=a b": "is not the name of an image",
        "--host-memory=1G": "a ResourceQuota",
    }
    for flag, words in refusals.items():
        refused = shed.cli("server", "start", *flags, flag, check=False)
        assert refused.returncode != 0
        assert words in refused.stderr.decode()


def test_jobs_wait_for_an_api_that_does_not_answer_and_can_be_cancelled(shed, flags):
    shed.start(*flags)
    job_id = shed.submit("--", "true")
    waits_for(shed, job_id, "waiting for Kubernetes: cannot reach its API at 127.0.0.1:")
    shed.cli("cancel", job_id)
    assert causes(shed.wait(job_id)) == ["cancelled"]
