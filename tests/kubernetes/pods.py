"""What the tests of the Kubernetes executor share."""

import textwrap

from cluster.api import path_of

from harness import wait_until

OURS = "trainshed/server"
# In a job's script: waits for `let_go`.
HOLD = 'until [ -e "$TRAINSHED_CHECKPOINT_DIR/go.lock" ]; do sleep 0.1; done'


def shell(script):
    return ["--", "sh", "-c", textwrap.dedent(script)]


def waits_for(shed, job_id, text):
    return shed.wait_for(job_id, lambda job: text in job["wait_reason"])["wait_reason"]


def let_go(release, job_id):
    """The file's name keeps it from counting as a checkpoint."""
    (release.jobs / job_id / "checkpoints/go.lock").touch()


def pod_of(release, job_id, attempt=1):
    selector = f"trainshed/job={job_id},trainshed/attempt={attempt}"
    [pod] = wait_until(lambda: release.cluster.pods(release.namespace, selector))
    return pod


def name_of(release, job_id, attempt=1):
    return pod_of(release, job_id, attempt)["metadata"]["name"]


def jobs_path(release):
    return f"/apis/batch/v1/namespaces/{release.namespace}/jobs"


def objects(release):
    """Every Job, pod and Secret that the server has made and that is still there."""
    paths = [jobs_path(release), *(path_of(k, release.namespace) for k in ("pods", "secrets"))]
    return [item for path in paths for item in release.cluster.api.items(path, labelSelector=OURS)]


def in_pool(pool, spec=None, **jobs):
    """Chart values for jobs that run only on the nodes with that `pool` label."""
    template = {"spec": {"nodeSelector": {"pool": pool}} | (spec or {})}
    return {"jobs": {"memory": "256Mi", "podTemplate": template} | jobs}
