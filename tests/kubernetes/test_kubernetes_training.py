"""Real frameworks on several nodes, each with a network of its own."""

import itertools
import re
import shutil
import textwrap
from pathlib import Path

import pytest
from cluster import Release
from pods import in_pool, let_go, objects

from harness import Shed, causes, wait_until

pytestmark = [pytest.mark.full, pytest.mark.release_only, pytest.mark.timeout(600)]

DDP = Path(__file__).with_name("ddp.py")
_numbers = itertools.count(1)


def line_of(mark):
    lines = DDP.read_text().splitlines()
    return f"ddp.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(mark))}"


def add_node(cluster):
    name = f"box-{next(_numbers)}"
    cluster.add_node(name, labels={"pool": "boxes"}, own_network=True)


@pytest.fixture(scope="module")
def release(cluster):
    for _ in range(4):
        add_node(cluster)
    with Release(cluster, in_pool("boxes", memory="1500Mi", nodeTimeout="8s")) as one:
        yield one


def train(user, *flags):
    shutil.copy(DDP, user.workdir)
    return user.submit("--nodes=3", "--env=OMP_NUM_THREADS=1", *flags, "--", "torchrun", "ddp.py")


def log_of(user, job_id, rank, *flags):
    result = user.cli("logs", f"--rank={rank}", *flags, job_id)
    return (result.stdout + result.stderr).decode()


def weights_of(user, job_id):
    found = {re.findall(r"weights (\w+)", log_of(user, job_id, rank))[-1] for rank in range(3)}
    assert len(found) == 1
    return found.pop()


@pytest.fixture(scope="module")
def undisturbed(release, tmp_path_factory):
    user = Shed(tmp_path_factory.mktemp("undisturbed"))
    release.login(user, "undisturbed")
    job = user.wait(train(user))
    assert causes(job) == ["none"], log_of(user, job["id"], 0)
    assert len({rank["node"] for rank in job["attempts"][0]["ranks"]}) == 3
    wait_until(lambda: not objects(release))
    return weights_of(user, job["id"])


def check_recovery(user, job, cause, undisturbed):
    """Returns the summary of the first attempt, without the name of rank 1 and its node."""
    assert causes(job) == [cause, "none"], job["attempts"][0]
    first = job["attempts"][0]
    assert first["failed_rank"] == 1
    for rank in range(3):
        assert "starts at step 6" in log_of(user, job["id"], rank, "--attempt=2")
    assert job["attempts"][1]["resumed"]
    assert weights_of(user, job["id"]) == undisturbed
    name = f"Rank 1 on node {first['ranks'][1]['node']}: "
    assert first["summary"].startswith(name)
    return first["summary"].removeprefix(name)


def test_a_segfault_is_put_on_its_rank_and_all_go_on(user, undisturbed):
    job = user.wait(train(user, "--env=FAULT=segfault"))
    summary = check_recovery(user, job, "native_crash", undisturbed)
    assert "SIGSEGV" in summary
    assert summary.endswith(f"at {line_of('# the segfault')}.")
    shown = user.cli("logs", job["id"])
    assert b"rank 0 of 3" in shown.stdout
    assert b"rank 1 of 3" not in shown.stdout
    assert b"trainshed logs --rank 1" in shown.stderr
    assert b"Fatal Python error: Segmentation fault" in shown.stderr
    assert b"rank 2 of 3" not in shown.stdout + shown.stderr
    assert "Segmentation fault" not in log_of(user, job["id"], 0)


def test_a_hang_is_put_on_the_rank_whose_stack_differs(user, undisturbed):
    job = user.wait(train(user, "--env=FAULT=hang", "--hang-timeout=45s"), timeout=300)
    summary = check_recovery(user, job, "hang", undisturbed)
    assert summary.endswith(f"at {line_of('# the hang')}.")


def test_a_node_that_goes_silent_is_given_up_and_avoided(cluster, user, undisturbed):
    job_id = train(user, "--env=FAULT=wait")
    wait_until(lambda: "waiting" in log_of(user, job_id, 1), 180)
    node = user.status(job_id)["attempts"][0]["ranks"][1]["node"]
    cluster.power_off(node)
    job = user.wait(job_id)
    assert "its node did not answer" in check_recovery(user, job, "worker_lost", undisturbed)
    assert node not in [rank["node"] for rank in job["attempts"][1]["ranks"]]
    assert "at no cost in retries" in job["attempts"][0]["recovery"]
    cluster.remove_node(node)
    add_node(cluster)
    # Only a kubelet would confirm the end of that node's pod.
    for left in objects_on(cluster, node):
        cluster.api.delete(left, gracePeriodSeconds=0)


def objects_on(cluster, node):
    pods = cluster.api.items("/api/v1/pods", fieldSelector=f"spec.nodeName={node}")
    return ["/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"]) for pod in pods]


def test_a_restart_of_the_server_disturbs_no_rank(release, user, undisturbed):
    job_id = train(user, "--env=FAULT=wait")
    wait_until(lambda: "waiting" in log_of(user, job_id, 1), 180)
    stacks = user.cli("stack", job_id).stdout.decode().split("Node rank ")[1:]
    assert ["in strike" in stack for stack in stacks] == [False, True, False]
    release.kill_server()
    let_go(release, job_id)
    release.wait_ready()
    assert causes(user.wait(job_id)) == ["none"]
    assert weights_of(user, job_id) == undisturbed


def test_an_exception_is_named_and_not_its_echoes_on_the_other_ranks(user):
    job = user.wait(train(user, "--env=FAULT=raise", "--env=VICTIM=2"))
    assert causes(job) == ["user_error"]
    assert re.fullmatch(
        rf"Rank 2 on node box-\d+: The job raised ValueError: a bad batch, at {line_of('# the raise')}.",
        job["summary"],
    )


def test_a_node_with_several_processes_names_the_one_that_failed(user):
    flags = ("--env=FAULT=segfault", "--env=VICTIM=3", "--retries=0", "--memory=3G")
    shutil.copy(DDP, user.workdir)
    command = ("torchrun", "--nproc-per-node=2", "ddp.py")
    job = user.wait(user.submit("--nodes=2", *flags, "--", *command))
    assert causes(job) == ["native_crash"]
    # The launcher says which only if it exits before the other node's loss of contact stops it.
    assert re.match(r"Rank (3 on node box-\d+ \(node rank 1\)|1 on node box-\d+): ", job["summary"])


SUM_OF_RANKS = {
    "plain": """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print("total", int(total))
        dist.destroy_process_group()
    """,
    "lightning": """
        import lightning, torch

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.line = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                print("total", int(self.all_gather(torch.tensor(self.global_rank + 1)).sum()))
                return self.line(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = lightning.Trainer(num_nodes=2, max_steps=1, logger=False)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4, 1)))
    """,
    "accelerate": """
        import accelerate, torch
        accelerator = accelerate.Accelerator()
        print("total", int(accelerator.gather(torch.tensor([accelerator.process_index + 1])).sum()))
        accelerator.end_training()
    """,
    "jax": """
        import jax
        from jax.experimental import multihost_utils
        jax.distributed.initialize()
        print("total", multihost_utils.process_allgather(jax.process_index() + 1).sum())
    """,
    "keras": """
        import os
        os.environ["KERAS_BACKEND"] = "jax"
        import jax, keras
        from jax.experimental import multihost_utils
        keras.distribution.initialize()
        print("total", multihost_utils.process_allgather(jax.process_index() + 1).sum())
    """,
}


@pytest.mark.parametrize(
    ("script", "launcher"),
    [
        ("plain", "python"),
        ("plain", "torchrun --rdzv-backend=c10d --rdzv-id=7"),
        ("lightning", "python"),
        ("accelerate", "accelerate launch"),
        ("jax", "python"),
        ("keras", "python"),
    ],
)
def test_an_unchanged_script_finds_its_other_node(user, script, launcher):
    (user.workdir / "train.py").write_text(textwrap.dedent(SUM_OF_RANKS[script]))
    job = user.wait(user.submit("--nodes=2", "--retries=0", "--", *launcher.split(), "train.py"))
    for rank in range(2):
        assert "total 3" in log_of(user, job["id"], rank)
    assert causes(job) == ["none"]
