"""In a container root may not trace other accounts' jobs, and still looks after their GPUs."""

import shutil
import subprocess

import pytest

from container_team import ContainerTeam
from harness import GIB, MIB, wait_until
from standins import GPU_JOB
from team import running

pytestmark = [pytest.mark.full, pytest.mark.release_only]


@pytest.fixture
def box(tmp_path, descendants, gpus, tree):
    """A server in a PID namespace of its own, with a GPU that every account can use."""
    gpus.add("nvidia", 4 * GIB, context=200 * MIB, parking="works")
    for link in gpus.lib.iterdir():
        library = link.resolve()
        link.unlink()
        shutil.copy(library, link)
    shutil.copy(GPU_JOB[-1], gpus.folder)
    (gpus.folder / "dev/nvidiactl").touch()
    tmp_path.chmod(0o755)
    subprocess.run(["chmod", "-R", "a+rwX", gpus.folder], check=True)
    with running(ContainerTeam(tmp_path, tree / "bin"), descendants) as team:
        team.env |= gpus.env | {"TRAINSHED_GPUS": "all"}
        unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
        server = ["/mnt/tree/bin/trainshed-server", "--listen=127.0.0.1:0", f"--sysfs={gpus.sysfs}"]
        process = subprocess.Popen([*team.inside, *unshare, *team.AS_ROOT, *server], env=team.env)
        wait_until((team.home / "server.sock").exists)
        yield team
    process.wait()


def start_holding(user, gpus, step):
    variables = [f"--env={name}={value}" for name, value in gpus.env.items()]
    command = ["/usr/bin/python3", gpus.folder / "gpu_job.py", step, "print=held", "wait=end"]
    job = user.submit("--gpu-memory=2G", *variables, "--", *command)
    user.wait_for_output(job, "held")
    return job


def test_memory_that_the_guard_misses_is_charged_to_its_job(box, gpus):
    ann = box.user("ann")
    job = start_holding(ann, gpus, "alloc=1G:unseen")
    ann.wait_for(job, lambda status: status["attempts"][0]["devices"][0]["used_bytes"] >= GIB)


def test_a_job_is_parked(box, gpus):
    def parks():
        protections = box.json("server", "status")["protections"]
        return any(one["name"] == "GPU parking" and one["active"] for one in protections)

    wait_until(parks)
    ann = box.user("ann")
    job = start_holding(ann, gpus, "alloc=1G")
    ann.cli("suspend", job)
    status = ann.wait_for(job, lambda status: "park" in status["wait_reason"])
    assert "with its GPU memory parked" in status["wait_reason"]
