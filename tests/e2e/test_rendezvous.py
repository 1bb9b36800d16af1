"""Several ranks on one host: each attempt has a port of its own, and a failed rank is named."""

import re
import sys

import pytest

from harness import causes

SHOW = ["--", "sh", "-c", "echo ${MASTER_PORT-none} ${PET_MASTER_PORT-none}"]
RANK = """
import os, sys, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print(f"port {os.environ['MASTER_PORT']};")
open(sys.argv[1]).read()
dist.destroy_process_group()
"""


def ports(shed, *flags_and_command):
    return shed.cli("run", *flags_and_command).stdout.decode().split()


@pytest.mark.release_only
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node=2",
        pytest.param(
            "accelerate.commands.launch --multi_gpu --num_processes=2", marks=pytest.mark.full
        ),
    ],
)
def test_two_launchers_with_default_flags_run_at_once(shed, gate, launcher):
    (shed.workdir / "rank.py").write_text(RANK)
    command = ["--retries=0", "--", sys.executable, "-m", *launcher.split(), "rank.py", gate]
    ids = [shed.submit("--memory=2G", *command) for _ in range(2)]
    logs = [shed.wait_for_output(job_id, ";") for job_id in ids]
    used = {int(re.search(rb"port (\d+);", log)[1]) for log in logs}
    assert len(used) == 2
    assert all(20_000 <= port < 29_000 for port in used)
    gate.open()
    assert [causes(shed.wait(job_id)) for job_id in ids] == [["none"]] * 2


def test_a_port_that_the_user_chose_is_kept(shed):
    assert ports(shed, "--env=MASTER_PORT=1234", *SHOW) == ["1234", "1234"]
    assert ports(shed, "--env=MASTER_PORT=", *SHOW) == ["none"]
    shed.env["PET_MASTER_PORT"] = "4321"
    assert ports(shed, *SHOW) == ["4321", "4321"]


def test_a_job_that_spans_machines_keeps_its_launchers_default(shed):
    assert ports(shed, *SHOW, "--nnodes", "2") == ["none", "none"]
    assert ports(shed, "--env=MASTER_ADDR=first-node", *SHOW) == ["none", "none"]
    assert ports(shed, "--env=MASTER_ADDR=localhost", *SHOW, "--nnodes=1")[0].isdigit()


def test_a_job_that_a_job_submits_gets_another_port(shed):
    outer, inner, same = ports(
        shed, "--", "sh", "-c", 'echo $MASTER_PORT; "$@"', "sh", shed.program, "run", *SHOW
    )
    assert outer != inner == same


def test_one_host_refuses_several_nodes_and_says_what_to_use(shed):
    refusal = shed.cli("run", "--nodes=2", "--", "true", check=False).stderr
    assert b"--nodes 2 needs a server on Kubernetes" in refusal
    assert b"--gpus N" in refusal
    assert not shed.json("list")
    assert ports(shed, "--nodes=1", *SHOW)[0].isdigit()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nodes=257 true", "must be from 1 to 256"),
        (
            "--nodes=2 torchrun --nproc-per-node 2 --standalone t.py",
            "--standalone keeps the job's 2",
        ),
        ("--nodes=2 python -m torch.distributed.run --nnodes=1 t.py", "--nnodes=1 keeps"),
        ("--nodes=2 torchrun t.py --standalone", "needs a server on Kubernetes"),
    ],
)
def test_a_job_whose_nodes_could_not_work_together_is_refused(shed, words, message):
    assert message in shed.cli("submit", *words.split(), check=False).stderr.decode()


FAILING_RANK = """
import ctypes, os, sys, torch, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    if rank == 1:
        ctypes.string_at(0) if sys.argv[1] == "crash" else {}["label"]
    dist.barrier()
if "RANK" in os.environ:
    work(int(os.environ["RANK"]))
elif __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "localhost"
    torch.multiprocessing.spawn(work, nprocs=2)
"""
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2"


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("launcher", "fault", "cause"),
    [
        (TORCHRUN, "crash", "native_crash"),
        pytest.param(TORCHRUN, "raise", "user_error", marks=pytest.mark.full),
        pytest.param("", "crash", "native_crash", marks=pytest.mark.full),
        pytest.param("", "raise", "user_error", marks=pytest.mark.full),
    ],
)
def test_the_rank_that_failed_is_named_and_not_one_that_lost_it(shed, launcher, fault, cause):
    (shed.workdir / "rank.py").write_text(FAILING_RANK)
    command = [sys.executable, *launcher.split(), "rank.py", fault]
    job = shed.wait(shed.submit("--memory=2G", "--retries=0", "--", *command))
    assert causes(job) == [cause]
    assert job["summary"].endswith(", in rank 1, at rank.py:6.")
