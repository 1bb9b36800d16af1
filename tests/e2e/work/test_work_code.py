"""A job runs what was submitted, as it would in its owner's shell."""

import os
import subprocess
import sys
import venv

import pytest

from harness import MIB, causes, python
from work_jobs import (
    CRASH,
    FIRST,
    PACKAGES,
    PYTHON_CLI,
    fetched,
    output,
    python_cli,
    refusal,
    run,
    shell,
    tree_of,
    write,
)

PROJECT = {
    "train.py": """
        import json, sys
        sys.path.insert(0, "src")
        from deep.er.net import WIDTH
        print(WIDTH, json.load(open("conf/model/a.json"))["lr"])
    """,
    "src/deep/er/net.py": "WIDTH = 1",
    "conf/model/a.json": '{"lr": 0.1}',
}
EDITS = {"src/deep/er/net.py": "WIDTH = 2", "conf/model/a.json": '{"lr": 0.2}'}
TRAIN = ["--", sys.executable, "train.py"]


@pytest.fixture
def held(shed, gate):
    """Submits jobs that wait until `held.release`, which returns their output."""

    class Held:
        def __init__(self):
            self.first = shed.submit(*gate.command)
            self.jobs = []

        def submit(self, *flags_and_command, **options):
            self.jobs.append(shed.submit("--after", self.first, *flags_and_command, **options))

        def release(self):
            gate.open()
            for job_id in self.jobs:
                assert causes(shed.wait(job_id))[-1] == "none", shed.logs(job_id).stderr.decode()
            return [output(shed, job_id).strip() for job_id in self.jobs]

    shed.env.pop("PYTHONDONTWRITEBYTECODE", None)
    return Held()


def test_each_job_sees_its_own_version_and_the_edits_stay(shed, held):
    write(shed.workdir, PROJECT)
    held.submit(*TRAIN)
    held.submit("--live-code", *TRAIN)
    write(shed.workdir, EDITS)
    held.submit(*TRAIN)
    assert held.release() == ["1 0.1", "2 0.2", "2 0.2"]
    assert b"as it was submitted" in shed.logs(held.jobs[0]).stderr
    assert {name: (shed.workdir / name).read_text() for name in EDITS} == EDITS


def test_bytecode_never_mixes_two_versions_of_one_size_and_time(shed, held):
    write(shed.workdir, PROJECT)
    net = shed.workdir / "src/deep/er/net.py"
    os.utime(net, (1000, 1000))
    held.submit(*TRAIN)
    write(shed.workdir, EDITS)
    os.utime(net, (1000, 1000))

    def in_shell():
        return subprocess.check_output(TRAIN[1:], cwd=shed.workdir, env=shed.env)

    assert in_shell() == b"2 0.2\n"
    assert held.release() == ["1 0.1"]
    assert in_shell() == b"2 0.2\n"


def test_code_that_was_moved_away_is_still_there(shed, held):
    write(shed.workdir, PROJECT | {"go.sh": f"#!/bin/sh\n{sys.executable} train.py"})
    (shed.workdir / "go.sh").chmod(0o755)
    held.submit("--", "./go.sh")
    held.submit(
        *python(
            "import os; print(*[os.path.join(top, *files) for top, _, files in os.walk('src')"
            " if '__' not in top])"
        )
    )
    for name in ("src", "conf", "train.py", "go.sh"):
        (shed.workdir / name).rename(shed.workdir / f"old-{name}")
    assert held.release() == ["1 0.1", "src src/deep src/deep/er/net.py"]


def test_edits_made_while_it_runs_do_not_reach_it_or_its_retry(shed, gate):
    script = f'cat "$1"\n{sys.executable} train.py\nif {FIRST}; then {CRASH}; fi\n'
    write(shed.workdir, PROJECT | {"go.sh": script})
    job_id = shed.submit("--", "bash", "go.sh", gate)
    gate.wait_for_job()
    write(shed.workdir, EDITS | {"go.sh": "echo edited; " * 30})
    gate.open()
    assert causes(shed.wait(job_id)) == ["native_crash", "none"]
    assert output(shed, job_id) == "1 0.1\n" * 2


@pytest.mark.parametrize("prefix", ["env -i", "LD_PRELOAD=libm.so.6"])
def test_a_job_with_an_environment_of_its_own_is_no_exception(shed, held, prefix):
    write(shed.workdir, PROJECT)
    held.submit(*shell(f"{prefix} {sys.executable} train.py"))
    write(shed.workdir, EDITS)
    assert held.release() == ["1 0.1"]


def test_code_outside_the_folder_counts_too(shed, held, tmp_path):
    files = {
        "lib/a.py": "A = 1",
        "bin/main.py": "import a, b, sys; print(a.A, b.B, open(sys.argv[1][9:]).read())",
        "bin/b.py": "B = 1",
        "c.yaml": "1",
    }
    write(tmp_path, files)
    held.submit(
        "--",
        sys.executable,
        "../bin/main.py",
        "--config=../c.yaml",
        env=shed.env | {"PYTHONPATH": str(tmp_path / "lib")},
    )
    write(tmp_path, {name: text.replace("1", "22") for name, text in files.items()})
    assert held.release() == ["1 1 1"]


def test_the_job_changes_files_as_in_a_shell_and_no_edit_is_lost(shed, held):
    write(shed.workdir, PROJECT)
    script = """
        import os, shutil
        shutil.copytree("src", "backup")
        with open("new", "w") as file:
            file.write("replaced")
        os.replace("new", "conf/model/a.json")
        shutil.rmtree("src")
        os.remove("train.py")
        print(open("conf/model/a.json").read(), sorted(os.listdir()))
    """
    held.submit(*python(script))
    write(shed.workdir, EDITS)
    (shed.workdir / "train.py").unlink()
    assert held.release() == ["replaced ['backup', 'conf']"]
    assert tree_of(shed.workdir) == {
        "backup/deep/er/net.py": "WIDTH = 1",
        "conf/model/a.json": "replaced",
    }
    assert sorted(fetched(shed, held.jobs[0]).values()) == sorted(EDITS.values())


def run_on_a_full_disk(mounted_shed, gate, change, steps):
    """Runs Python's `steps` once `change` has edited the project and the server's disk is full."""
    shed = mounted_shed('mount -t tmpfs -o size=96m,mode=700 tmpfs "$TRAINSHED_HOME"')
    write(shed.workdir, PROJECT)
    script = """
        import contextlib, os, sys
        gate, filler, *steps = sys.argv[1:]
        open(gate).read()
        said = []
        with open(filler, "wb", buffering=0) as file:
            os.unlink(filler)
            for step in steps:
                # The server may have given back its reserve since the last step.
                with contextlib.suppress(OSError):
                    while True:
                        file.write(bytes(1 << 20))
                try:
                    said.append(eval(step))
                except OSError as error:
                    said.append(error.strerror)
        print(*said, sep="\\n")
    """
    job_id = shed.submit(*python(script), gate, shed.home / "filler", *steps)
    gate.wait_for_job()
    change(shed.workdir)
    gate.open()
    job = shed.wait(job_id)
    assert causes(job) == ["none"]
    return shed, job, output(shed, job_id).splitlines()


def test_a_full_disk_does_not_keep_a_job_from_its_code(mounted_shed, gate):
    def change(folder):
        write(folder, EDITS | {"conf/model/a.json": "a longer text than it was"})
        (folder / "train.py").unlink()

    config = "'conf/model/a.json'"
    steps = {
        f"open({config}).read()": PROJECT["conf/model/a.json"],
        f"open(os.open({config}, os.O_NOFOLLOW)).read()": PROJECT["conf/model/a.json"],
        f"os.stat({config}).st_size, os.lstat({config}).st_size": "(11, 11)",
        f"os.popen('stat -c %F,%s ' + {config}).read().strip()": "regular file,11",
        "os.access('train.py', os.R_OK, follow_symlinks=False)": "True",
        "__import__('importlib').import_module('src.deep.er.net').WIDTH": "1",
        "os.popen('ls /proc/$PPID/fd -l | grep -c memfd').read().strip()": "0",
    }
    _, _, said = run_on_a_full_disk(mounted_shed, gate, change, steps)
    assert said == list(steps.values())


def test_an_edit_that_cannot_be_saved_is_not_overwritten(mounted_shed, gate):
    edit = "#" * 40 * MIB  # More than the server's reserve.
    steps = [
        "open('train.py', 'w')",
        "os.remove('train.py')",
        "os.replace('conf/model/a.json', 'train.py')",
    ]
    shed, job, said = run_on_a_full_disk(
        mounted_shed, gate, lambda folder: write(folder, {"train.py": edit}), steps
    )
    assert said == ["No space left on device"] * len(steps)
    assert (shed.workdir / "train.py").read_text() == edit
    assert not any("wrote over" in warning for warning in job["attempts"][0]["warnings"])


def test_what_jobs_write_is_never_rolled_back(shed, held):
    write(shed.workdir, {"count.json": "0"})
    add_one = "n=$(cat count.json); echo $((n + 1)) > new; mv new count.json; cat count.json"
    held.submit(*shell(f"{add_one}; if {FIRST}; then {CRASH}; fi"))
    held.submit("--after", held.jobs[-1], *shell(add_one))
    assert held.release() == ["1\n2", "3"]


def test_a_rerun_takes_todays_code(shed):
    write(shed.workdir, PROJECT)
    job = run(shed, *TRAIN)
    write(shed.workdir, EDITS)
    again = shed.cli("rerun", job["id"]).stdout.decode().strip()
    shed.wait(again)
    assert output(shed, again) == "2 0.2\n"


def test_data_and_environments_are_not_copied_at_the_submit(shed):
    labels = {f"labels/{number}.json": "x" * 1000 for number in range(300)}
    write(
        shed.workdir, labels | {"env/pyvenv.cfg": "", "env/lib/big.py": "#" * 100_000, "a.py": ""}
    )
    run(shed, "--", "true")
    assert (
        sum(path.stat().st_size for path in (shed.home / "blobs").rglob("*") if path.is_file())
        < 1000
    )


@pytest.mark.parametrize("how", ["PYTHONPATH", "pth", "finder"])
def test_a_copy_imports_from_the_copy(shed, held, tmp_path, how):
    write(shed.workdir, {"src/net/__init__.py": "WIDTH = 1"})
    venv.create(tmp_path / "env")
    [packages] = (tmp_path / "env").glob("lib/python3*/site-packages")
    source = shed.workdir / "src"
    if how == "pth":
        write(packages, {"__editable__.net.pth": f"{source}\n"})
    if how == "finder":
        mapping = f"MAPPING: dict[str, str] = {{'net': '{source}/net'}}\n"
        write(packages, {"__editable___net_finder.py": mapping})
    environment = shed.env | ({how: str(source)} if how == "PYTHONPATH" else {})
    command = ["--python", tmp_path / "env", "--", "python", "-c", "import net; print(net.WIDTH)"]
    held.submit("--upload", *command, env=environment)
    write(shed.workdir, {"src/net/__init__.py": "WIDTH = 22"})
    assert held.release() == ["1"]


@pytest.mark.parametrize("client", ["cli", "python"])
def test_an_upload_has_tracked_files_checkpoints_and_times(shed, client):
    ignored = {
        "conf/tracked.json": "",
        "conf/other.json": "",
        "conf/large.json": "",
        "out/ckpt/step-9/w": "",
        "out/plot": "",
    }
    write(shed.workdir, ignored | {".gitignore": "conf/\nout/\n", ".trainshedignore": "large.json"})
    subprocess.run(
        "git init -q; git add -f conf/tracked.json conf/large.json",
        shell=True,
        cwd=shed.workdir,
        check=True,
    )
    os.utime(shed.workdir / "out/ckpt/step-9/w", (1234, 1234))
    words = [
        "run",
        "--upload",
        "--checkpoint-dir=out/ckpt",
        *shell("find conf out -type f; stat -c %Y out/ckpt/step-9/w out/ckpt/step-9"),
    ]
    result = shed.cli(*words) if client == "cli" else python_cli(shed, *words)
    assert result.stdout.split() == [b"conf/tracked.json", b"out/ckpt/step-9/w", b"1234", b"1234"]


def test_a_copy_has_what_the_jobs_before_it_wrote_but_keeps_later_edits(shed, gate):
    write(shed.workdir, {"model": "old", "notes": "old"})
    first = shed.submit(
        "--upload", *shell('cat "$1"; echo trained | tee model notes > extra', gate)
    )
    second = shed.submit("--upload", "--after", first, *shell("echo evaluated > report"))
    write(shed.workdir, {"notes": "edited\n"})
    third = shed.submit(
        "--upload", "--after", second, "--", "cat", "model", "notes", "extra", "report"
    )
    gate.open()
    assert shed.wait(third)["state"] == "succeeded"
    assert output(shed, third).split() == ["trained", "edited", "trained", "evaluated"]
    assert fetched(shed, second) == {"report": "evaluated"}


@pytest.mark.parametrize("client", ["cli", "python"])
def test_a_job_gets_its_submitters_cpus_nice_value_and_limits(shed, client):
    cpu = min(os.sched_getaffinity(0))
    narrow = ["taskset", "-c", str(cpu), "prlimit", "--cpu=600:", "--nofile=300:"]
    program = [shed.program] if client == "cli" else PYTHON_CLI
    report = ["bash", "-c", "echo $(nproc) $(nice) $(ulimit -t) $(ulimit -Hn) $(ulimit -Sn)"]
    environment = {k: v for k, v in shed.env.items() if k != "OMP_NUM_THREADS"} | {
        "PYTHONPATH": str(PACKAGES)
    }

    def said(*command):
        return subprocess.check_output(command, env=environment, cwd=shed.workdir)

    # The first of them starts the server, which could not raise a hard limit of its own.
    for prefix in (narrow, [], ["nice", "-n", "3", "prlimit", "--nofile=300:400"]):
        assert said(*prefix, *program, "run", "--", *report) == said(*prefix, *report)
    assert shed.json("server", "status")["cpus"] == len(os.sched_getaffinity(0))


def test_a_server_never_starts_inside_a_job(shed, tmp_path):
    assert "outside any job" in refusal(
        shed, "run", "--", "env", f"TRAINSHED_HOME={tmp_path}/other", "trainshed", "list"
    )
