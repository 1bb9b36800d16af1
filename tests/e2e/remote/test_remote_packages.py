"""Packages that a job brings, installed by the real uv from an index in a folder."""

import os
import subprocess
import sys

import pytest

from harness import BIN, GIB, MIB, causes
from kernel_driver import Notebook, install_kernel
from package_index import Index
from standins import GPU_JOB
from webhook import Hook
from work_jobs import output, run, shell, write

UV = BIN.parent / "lib/trainshed/tools/uv"
SHOW = ("python", "-c", "import alpha; print(alpha.VERSION)")
HEADER = '# /// script\n# dependencies = ["alpha==1.0"]\n# ///\n'
ALONE = "import alpha, importlib.util as u; print(alpha.VERSION, u.find_spec('numpy') is None)\n"


@pytest.fixture(autouse=True)
def index(shed, tmp_path):
    index = Index(tmp_path / "index")
    index.add("alpha", "1.0")
    index.add("alpha", "2.0")
    index.serve(shed)
    return index


def environments(shed):
    return sorted(mark.parent for mark in shed.home.glob("jobs/caches/*/env-*/trainshed-whole"))


def builds_slowly(shed, index, steps):
    """A package whose build runs those lines of Python, and gives the wheel of `slow`."""
    wheel = index.add("slow")
    backend = f"""
        import shutil
        def build_wheel(folder, *_, **__):
            {steps}
            shutil.copy({str(wheel)!r}, folder)
            return {wheel.name!r}
    """
    settings = """
        [build-system]
        requires = []
        build-backend = "backend"
        backend-path = ["."]
    """
    write(shed.workdir, {"slow/backend.py": backend, "slow/pyproject.toml": settings})
    return "--pip=./slow"


def test_packages_are_added_to_the_chosen_pythons_which_stays_as_it_was(shed, me, index):
    # The index has no NumPy, so this can be installed only beside the one that is there.
    index.add("beta", needs=["numpy", "alpha<2"])
    index.add("tqdm", "99.0")
    script = """
        python -c 'import alpha, numpy, tqdm; print(alpha.VERSION, tqdm.VERSION, numpy.__file__)'
        beta
    """
    result = me.cli("run", "--pip=beta", "--pip", "tqdm>=99", *shell(script))
    alpha, tqdm, numpy, beta = result.stdout.decode().split()
    assert (alpha, tqdm, beta, numpy.startswith(sys.prefix)) == ("1.0", "99.0", "1.0", True)
    assert b"+ beta==1.0" in result.stderr
    assert me.cli("run", *SHOW, check=False).returncode == 1


def test_the_pythons_own_programs_see_the_additions(shed):
    write(shed.workdir, {"test_it.py": "def test_it(): import alpha"})
    shed.cli("run", "--pip=alpha", "pytest", "-p", "no:cacheprovider", "test_it.py")


def test_an_environment_is_made_once_for_each_list(shed):
    write(shed.workdir, {"needs/all.txt": "-r pins.txt\n", "needs/pins.txt": "alpha==1.0\n"})
    jobs = [shed.submit("--requirements=needs/all.txt", *SHOW) for _ in range(3)]
    assert [causes(shed.wait(job)) for job in jobs] == [["none"]] * 3
    assert sum(b"+ alpha" in shed.logs(job).stderr for job in jobs) == 1
    assert len(environments(shed)) == 1
    write(shed.workdir, {"needs/pins.txt": "alpha==2.0\n"})
    assert shed.cli("run", "--requirements=needs/all.txt", *SHOW).stdout == b"2.0\n"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfalpha==1.0\r\n",
        "alpha==1.0\r\n".encode("utf-16"),
        b"# pinned\n\n  Alpha == 1.0  # why",
    ],
)
def test_a_list_works_as_people_save_it(me, saved):
    (me.workdir / "my list.txt").write_bytes(saved)
    assert me.cli("run", "--requirements", "my list.txt", *SHOW).stdout == b"1.0\n"


def test_what_one_job_installs_is_not_there_for_the_next(shed, index):
    wheel = index.add("stray")
    install = f"chmod u+w $VIRTUAL_ENV/lib/*/site-packages; pip install --no-index {wheel}; stray"
    assert shed.cli("run", "--pip=alpha", "sh", "-c", install).stdout.endswith(b"\n1.0\n")
    for _ in range(2):
        later = run(shed, "--pip=alpha", "python", "-c", "import alpha, stray")
        assert "no module named stray" in later["summary"]
    assert len(environments(shed)) == 2


def test_a_queued_job_installs_the_list_that_it_was_submitted_with(shed, gate):
    write(shed.workdir, {"list.txt": "alpha==1.0"})
    job = shed.submit("--after", shed.submit(*gate.command), "--requirements=list.txt", *SHOW)
    write(shed.workdir, {"list.txt": "alpha==2.0"})
    gate.open()
    assert output(shed, shed.wait(job)["id"]) == "1.0\n"


def test_a_failure_is_told_in_uvs_words_and_is_not_kept(shed, index):
    job = run(shed, "--pip=alpha>=3", *SHOW)
    assert causes(job) == ["missing_dependency"]
    assert "alpha>=3" in job["summary"]
    assert "No solution found" in job["summary"]
    index.add("alpha", "3.0")
    assert shed.cli("run", "--pip=alpha>=3", *SHOW).stdout == b"3.0\n"


def test_bad_requests_are_refused_and_no_password_is_shown(shed, me, index):
    assert "absent.txt" in me.refused("submit", "--requirements=absent.txt", "true")
    (shed.workdir / "huge.txt").write_bytes(bytes(MIB + 1))
    assert "1 MiB" in me.refused("submit", "--requirements=huge.txt", "true")
    assert "one line" in me.refused("submit", "--pip=alpha\n--no-deps", "true")
    with Hook() as server_without_files:
        place = server_without_files.url.replace("//", "//ann:hunter2@")
        job = run(shed, f"--pip=stray @ {place}/{index.add('stray').name}", "true")
    assert causes(job) == ["missing_dependency"]
    assert "hunter2" not in str(job) + shed.logs(job["id"]).stderr.decode()


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_scripts_header_gives_an_upload_its_whole_environment(shed, start, line_end):
    (shed.workdir / "train.py").write_text(start + HEADER + ALONE, newline=line_end)
    result = shed.cli("run", "--upload", "python", "train.py")
    assert result.stdout == b"1.0 True\n"
    assert b"comes from train.py's header" in result.stderr
    assert shed.cli("ls", "1").stdout == b""


def test_a_header_changes_nothing_in_place_or_with_a_chosen_python(shed):
    write(shed.workdir, {"train.py": HEADER + "import sys; print(sys.prefix)"})
    for flags in ([], ["--upload", f"--python={sys.executable}"]):
        assert shed.cli("run", *flags, "python", "train.py").stdout.decode().strip() == sys.prefix
    assert environments(shed) == []


def test_a_lock_file_gives_an_upload_its_whole_environment(shed, me, index):
    project = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["alpha"]\n'
    write(shed.workdir, {"pyproject.toml": project, "train.py": ALONE})
    lock = [UV, "lock", "--no-cache", "--python", sys.executable]
    subprocess.run(lock, cwd=shed.workdir, env=shed.env, check=True)
    index.add("alpha", "3.0")
    for _ in range(2):
        result = me.cli("run", "--upload", "python", "train.py")
        assert result.stdout == b"2.0 True\n"
        assert b"comes from uv.lock" in result.stderr
    assert len(environments(shed)) == 1


def test_making_it_is_shown_can_be_cancelled_and_is_started_afresh(shed, index, gate):
    flag = builds_slowly(shed, index, f"open({str(gate)!r}).read()")
    job = shed.submit("--upload", flag, "slow")
    gate.wait_for_job()
    waiting = shed.wait_for(job, lambda job: "Python environment" in job["wait_reason"])
    assert waiting["attempts"][0]["phase"] == "preparing"
    shed.cli("cancel", job)
    assert shed.wait(job)["state"] == "cancelled"
    assert environments(shed) == []
    gate.open()
    assert shed.cli("run", "--upload", flag, "slow").stdout == b"1.0\n"


def test_making_it_is_held_to_the_budget_but_is_outside_the_peak(shed, index):
    flag = builds_slowly(shed, index, "import time; kept = b'x' * 400 * 2**20; time.sleep(1)")
    capped = run(shed, "--memory=200M", "--retries=0", flag, "true")
    assert causes(capped) == ["host_oom"]
    assert "still making its Python environment" in capped["summary"]
    [attempt] = run(shed, flag, "true")["attempts"]
    assert (attempt["cause"], attempt["peak_host_bytes"] < 100 * MIB) == ("none", True)


def test_no_gpu_is_held_meanwhile(shed, index, gpus, gate):
    gpus.add(total=12 * GIB)
    gpus.serve(shed)
    flag = builds_slowly(shed, index, f"open({str(gate)!r}).read()")
    command = ("--gpu-memory=8G", "--", *GPU_JOB, "alloc=6G", "print=held")
    job = shed.submit(flag, *command)
    gate.wait_for_job()
    assert shed.cli("run", *command).stdout == b"held\n"
    shed.kill_server()
    gate.open()
    [attempt] = shed.wait(job)["attempts"]
    assert (attempt["cause"], attempt["devices"][0]["peak_bytes"] >= 6 * GIB) == ("none", True)
    logs = shed.logs(job)
    assert (logs.stdout, logs.stderr.count(b"+ slow")) == (b"held\n", 1)


def test_the_cache_drops_the_oldest_that_no_job_uses(shed, index, gate):
    shed.start("--max-cache=20M")
    for name in ("one", "two", "three", "four"):
        index.add(name, source="#" * 8 * MIB)
    held = shed.submit("--pip=one", *shell(f"cat {gate}; one"))
    gate.wait_for_job()
    for name in ("two", "three", "four"):
        shed.cli("run", f"--pip={name}", name)
    kept = {name for folder in environments(shed) for name in os.listdir(folder / "bin")}
    assert kept & {"one", "two", "three", "four"} == {"one", "four"}
    gate.open()
    assert output(shed, shed.wait(held)["id"]) == "1.0\n"


def test_functions_and_kernels_get_packages(shed, script):
    source = """
        import trainshed

        def version():
            import alpha
            return alpha.VERSION

        print(trainshed.connect().submit(version, pip="alpha<2").result())
    """
    assert script(source) == "1.0\n"
    install_kernel(shed, "--pip", "alpha")
    notebook = Notebook(shed)
    try:
        assert notebook.run("import alpha; alpha.VERSION").value == "'2.0'"
    finally:
        notebook.close()


def test_python_works_where_there_is_only_python3(shed, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to(sys.executable)
    path = f"--env=PATH={tmp_path}/bin"
    assert shed.cli("run", path, "python", "-c", "print(1)").stdout == b"1\n"
    assert (
        shed.cli("run", path, "--upload", "/bin/sh", "-c", "python -c 'print(2)'").stdout == b"2\n"
    )
