"""Budgets: what is charged, and what happens at their edge."""

import os

import pytest

from harness import GIB, HOG, MIB, Gate, Shed, causes, python, wait_until

# Starts a script that grabs memory with take(MIB_COUNT), and waits at the gates in `gates`.
PRELUDE = """
import mmap, os, sys
held = []
gates = sys.argv[1:]
def take(mib):
    for _ in range(mib // 10):
        held.append(bytearray(b"x") * (10 << 20))
def forked(count, work):
    children = []
    for _ in range(count):
        if (pid := os.fork()) == 0:
            work()
            os._exit(0)
        children.append(pid)
    return children
def join(children):
    assert all(os.waitpid(pid, 0)[1] == 0 for pid in children)
"""
# It then stays, or it could end between two of the watchdog's samples.
GROW = "take(700); open(gates[0]).read()"


def script(body, *gates):
    return python(PRELUDE + body, *gates)


def last(job):
    return job["attempts"][-1]


def holds(mib):
    return lambda job: job["attempts"] and last(job)["host_bytes"] >= mib * MIB


def is_paused(job):
    return job["wait_reason"].startswith("paused")


@pytest.mark.parametrize("flags", [[], ["--threads", "2", "--huge-pages"]])
def test_a_hog_is_stopped_at_its_cap_and_its_neighbour_is_not(shed, gate, flags):
    shed.start("--host-memory", "1GiB")
    neighbour = shed.submit("--memory", "300MiB", *script("take(200); open(gates[0]).read()", gate))
    gate.wait_for_job()
    hog = shed.wait(shed.submit("--memory", "512MiB", "--", HOG, *flags, "--hold", 60, 3072))
    gate.open()

    [attempt] = hog["attempts"]
    assert (hog["state"], attempt["cause"]) == ("failed", "host_oom")
    assert "512 MiB" in attempt["summary"]
    assert attempt["host_budget_bytes"] == 512 * MIB < attempt["peak_host_bytes"]
    neighbour = shed.wait(neighbour)
    assert (neighbour["state"], len(neighbour["attempts"])) == ("succeeded", 1)


def test_an_undeclared_job_grows_and_teaches_the_next(shed, gate):
    shed.start("--host-memory", "2GiB")
    command = script("take(1400); open(gates[0]).read()", gate)
    first = shed.submit(*command)
    shed.wait_for(first, holds(1400))
    gate.open()
    [attempt] = shed.wait(first)["attempts"]
    assert (attempt["cause"], attempt["host_budget_source"]) == ("none", "first_run")

    shed.kill_server()
    [again] = shed.wait(shed.submit(*command))["attempts"]
    assert again["host_budget_source"] == "learned"
    assert again["host_budget_bytes"] == pytest.approx(1.2 * attempt["peak_host_bytes"], rel=0.05)


def test_a_settled_first_run_shrinks_and_makes_room(shed, gate):
    shed.start("--host-memory", "2GiB")
    small = shed.submit("--settle-time", "200ms", *script("take(100); open(gates[0]).read()", gate))
    gate.wait_for_job()
    assert shed.wait(shed.submit("--memory", "1700MiB", "--", "true"))["state"] == "succeeded"
    assert last(shed.status(small))["host_budget_bytes"] < 250 * MIB


def test_a_job_that_grows_pauses_with_its_clocks_stopped_until_there_is_room(shed, gate, tmp_path):
    shed.start("--host-memory", "2GiB")
    neighbour = shed.submit("--memory", "1536MiB", *gate.command)
    grower = shed.submit("--hang-timeout", "8s", "--timeout", "8s", *script(GROW, gate))
    assert f"job {neighbour} holds 1.5 GiB" in shed.wait_for(grower, is_paused)["wait_reason"]
    # A job on another server shows when those limits would have run out.
    other = Shed(tmp_path / "clock")
    other.cli("run", "--timeout", "9s", "--", "sleep", "inf", check=False)
    other.close()
    assert is_paused(shed.status(grower))

    gate.open()
    assert causes(shed.wait(grower)) == ["none"]


def test_two_undeclared_jobs_that_both_outgrow_their_budgets_finish(shed, tmp_path):
    shed.start("--host-memory", "2GiB")
    gate = Gate(tmp_path / "both-running")
    body = "take(800); print('ready'); open(gates[0]).read(); take(700)"
    older, younger = (shed.submit("--retries", 1, *script(body + f" # {n}", gate)) for n in (1, 2))
    for job in (older, younger):
        shed.wait_for_output(job, "ready")
    gate.open()

    assert causes(shed.wait(older)) == ["none"]
    yielded, second = shed.wait(younger)["attempts"]
    assert (yielded["cause"], second["cause"]) == ("host_oom", "none")
    assert "no cost in retries" in yielded["recovery"]
    assert second["host_budget_bytes"] >= 1.5 * yielded["host_budget_bytes"]


def test_a_long_pause_with_a_checkpoint_goes_back_to_the_queue(shed, gate):
    shed.start("--host-memory", "2GiB", "--pause-limit", "200ms")
    shed.submit("--memory", "1536MiB", *gate.command)
    save = "open(os.environ['TRAINSHED_CHECKPOINT_DIR'] + '/step', 'w').close()\n"
    grower = shed.submit(*script(save + GROW, gate))
    shed.wait_for(grower, lambda job: job["state"] == "queued" and job["attempts"])
    gate.open()
    assert causes(shed.wait(grower)) == ["host_oom", "none"]


def test_a_job_pauses_at_its_budget_while_the_server_is_down(shed, gate, tmp_path):
    shed.start("--host-memory", "2GiB")
    body = "print(os.getpid(), 'started'); open(gates[0]).read(); take(1400); open(gates[1]).read()"
    end = Gate(tmp_path / "end")
    job = shed.submit(*script(body, gate, end))
    pid = int(shed.wait_for_output(job, "started").split()[0])
    shed.kill_server()
    gate.open()
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
        wait_until(lambda: b") T " in os.pread(stat.fileno(), 200, 0))
    end.open()
    assert causes(shed.wait(job)) == ["none"]


def test_a_paused_job_still_gets_its_grace_when_cancelled(shed, gate):
    shed.start("--host-memory", "2GiB")
    shed.submit("--memory", "1536MiB", *gate.command)
    body = "import signal; signal.signal(15, lambda *_: sys.exit('saved'))\n"
    job = shed.submit(*script(body + GROW, gate))
    shed.wait_for(job, is_paused)
    shed.cli("cancel", job)
    assert last(shed.wait(job))["cause"] == "cancelled"
    assert b"saved" in shed.logs(job).stderr


@pytest.mark.parametrize("flags", [[], ["--memory", "512MiB"]])
def test_the_microbatch_is_halved_once_no_larger_budget_can_exist(shed, gate, flags):
    shed.start("--host-memory", "512MiB")
    body = """
size = int(os.environ["TRAINSHED_MICROBATCH"])
take(200 * size)
if size > 2:
    open(gates[0]).read()
"""
    job = shed.wait(shed.submit("--microbatch", 8, *flags, *script(body, gate)))
    assert [(attempt["microbatch"], attempt["cause"]) for attempt in job["attempts"]] == [
        (8, "host_oom"),
        (4, "host_oom"),
        (2, "none"),
    ]


def test_a_job_that_outgrows_the_server_fails_with_the_numbers(shed):
    shed.start("--host-memory", "512MiB")
    job = shed.wait(shed.submit("--", HOG, "--hold", 60, 2048))
    assert (job["state"], causes(job)) == ("failed", ["host_oom"])
    assert "jobs can have 512 MiB" in job["summary"]


def test_four_forked_data_loaders_are_not_charged_four_times(shed):
    source = """
        import torch
        data = torch.ones(600, 1 << 18)  # 600 MiB
        loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(data), batch_size=4, num_workers=4
        )
        for _ in range(3):
            assert sum(batch.sum().item() for (batch,) in loader) == data.numel()
    """
    [attempt] = shed.wait(shed.submit("--memory", "1400MiB", *python(source)))["attempts"]
    assert attempt["cause"] == "none", attempt
    assert 600 * MIB < attempt["peak_host_bytes"] < 1400 * MIB


def test_forks_are_charged_once_and_then_for_what_they_copy(shed, tmp_path):
    copy, finish = Gate(tmp_path / "copy"), Gate(tmp_path / "finish")
    body = """
take(300)
def work():
    os.write(1, b"+")
    open(gates[0]).read()
    for block in held[:10]:
        block[::4096] = bytes(len(block) // 4096)
    open(gates[1]).read()
join(forked(4, work))
"""
    job = shed.submit("--memory", "1GiB", *script(body, copy, finish))
    shed.wait_for_output(job, "++++")
    assert last(shed.wait_for(job, holds(300)))["peak_host_bytes"] < 360 * MIB
    copy.open()
    shed.wait_for(job, holds(690))
    finish.open()
    [attempt] = shed.wait(job)["attempts"]
    assert attempt["cause"] == "none"
    assert attempt["peak_host_bytes"] < 780 * MIB


FILL = "for _ in range(60): {}.write(bytes(10 << 20))\n"
OVER_THE_CAP = {
    "copy-on-write": """
take(200)
def work():
    for block in held:
        block[::4096] = bytes(len(block) // 4096)
    open(gates[0]).read()
forked(3, work)
""",
    "separate processes": "forked(4, lambda: (take(150), open(gates[0]).read()))\n",
    "a daemon": "def work(): take(600); open(gates[0])\n"
    "forked(1, lambda: (os.setsid(), forked(1, work)))\n",
    "a shared mapping": "shared = mmap.mmap(-1, 600 << 20)\n" + FILL.format("shared"),
    "an unmapped memfd": "import ctypes\n"
    "file = open(ctypes.CDLL(None).syscall(319, b'data', 0), 'wb')\n" + FILL.format("file"),
    "an unmapped file in /dev/shm": "import tempfile\n"
    "file = tempfile.TemporaryFile(dir='/dev/shm')\n" + FILL.format("file"),
}


@pytest.mark.parametrize("kind", OVER_THE_CAP)
def test_every_kind_of_memory_is_charged(mounted_shed, gate, kind):
    shed = mounted_shed("mount -t tmpfs -o size=1g tmpfs /dev/shm")
    command = script(OVER_THE_CAP[kind] + "open(gates[0]).read()", gate)
    job = shed.wait(shed.submit("--memory", "512MiB", *command))
    assert causes(job) == ["host_oom"]


def test_a_shared_file_that_many_map_is_charged_once(shed, gate):
    body = """
import ctypes
fd = ctypes.CDLL(None).syscall(319, b"data", 0)  # memfd_create
os.ftruncate(fd, 300 << 20)
shared = mmap.mmap(fd, 300 << 20)
def work():
    shared[::4096] = bytes(len(shared) // 4096)
    os.write(1, b"+")
    open(gates[0]).read()
join(forked(4, work))
"""
    job = shed.submit("--memory", "400MiB", *script(body, gate))
    shed.wait_for_output(job, "++++")
    shed.wait_for(job, holds(300))
    gate.open()
    assert causes(shed.wait(job)) == ["none"]


def test_a_mapped_data_set_is_not_charged(shed, gate):
    with open(shed.workdir / "data", "wb") as data:
        data.truncate(400 * MIB)
    if os.popen(f"stat -f -c %T '{shed.workdir}'").read().strip() == "tmpfs":
        pytest.skip("the temporary folder is in memory, where a file is no cache")
    body = """
data = mmap.mmap(os.open("data", os.O_RDONLY), 0, prot=mmap.PROT_READ)
assert not any(data[::4096])
take(40)
open(gates[0]).read()
"""
    job = shed.submit("--memory", "128MiB", *script(body, gate))
    shed.wait_for(job, holds(40))
    gate.open()
    assert causes(shed.wait(job)) == ["none"]


def test_a_killed_jobs_shared_memory_segments_are_freed(mounted_shed, gate):
    shed = mounted_shed("mount -t tmpfs -o size=1g tmpfs /dev/shm")
    body = """
from multiprocessing.shared_memory import SharedMemory
segment = SharedMemory(create=True, size=100 << 20)
segment.buf[::4096] = bytes(segment.size // 4096)
open("/dev/shm/model.pt", "w").close()
open(gates[0]).read()
"""
    job = shed.submit(*script(body, gate))
    shed.wait_for(job, holds(100))
    shed.cli("cancel", "--force", job)
    shed.wait(job)
    assert os.listdir(shed.outside("/dev/shm")) == ["model.pt"]


def test_other_programs_keep_a_job_waiting_or_stop_it_and_are_named(mounted_shed, gate, tmp_path):
    # Really filling the machine is too dangerous for a test, so it is shown a small one.
    meminfo = tmp_path / "meminfo"
    meminfo.touch()

    def set_available(size):
        with open(meminfo, "r+") as file:
            file.write(f"MemTotal: {4 * GIB >> 10} kB\nMemAvailable: {size >> 10:10} kB\n")

    set_available(600 * MIB)
    shed = mounted_shed(f"mount --bind '{meminfo}' /proc/meminfo")
    shed.start("--headroom", "512MiB")
    with shed.program_beside(HOG, "--hold", "600", "100"):
        job = shed.submit("--memory", "1GiB", *script("take(200); open(gates[0]).read()", gate))
        reason = shed.wait_for(job, lambda job: "most of all" in job["wait_reason"])["wait_reason"]
        assert "other programs hold 3.41 GiB" in reason
        set_available(3 * GIB)
        shed.wait_for(job, holds(200))
        set_available(100 * MIB)
        stopped = shed.wait_for(job, lambda job: job["state"] == "queued")
    assert last(stopped)["cause"] == "host_oom"
    assert "only 100 MiB left" in last(stopped)["summary"]
    assert "(pid " in last(stopped)["summary"]
    set_available(3 * GIB)
    gate.open()
    assert shed.wait(job)["state"] == "succeeded"
