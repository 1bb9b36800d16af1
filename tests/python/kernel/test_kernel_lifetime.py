"""How a kernel is installed, waits, sleeps and ends."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

from harness import is_alive, kill, wait_until
from kernel_driver import PACKAGE_HOME, TIMEOUT, install_kernel, jupyter_environment


def test_install_writes_a_kernelspec_and_refuses_bad_flags(shed, tmp_path):
    flags = ["--memory", "2G", "--idle-timeout", "1h", "--retries", "0"]
    done = install_kernel(shed, "--name", "big", "--prefix", tmp_path / "prefix", *flags)
    assert "--retries has no effect" in done.stderr
    spec = json.loads((tmp_path / "prefix/share/jupyter/kernels/big/kernel.json").read_text())
    assert spec["argv"][-7:] == ["{connection_file}", *flags]
    assert spec["display_name"] == "Python 3 (Trainshed: big)"

    for bad, complaint in (
        (["--memory", "4"], "--memory"),
        (["--idle-timeout", "soon"], "--idle-timeout"),
        (["--memroy", "4G"], "did you mean --memory"),
        (["--name", "a/b"], "a/b"),
    ):
        refused = install_kernel(shed, *bad, check=False)
        assert refused.returncode != 0
        assert complaint in refused.stderr
        assert "Traceback" not in refused.stderr
    assert not (tmp_path / "jupyter/kernels/trainshed").exists()


def test_the_proxy_needs_nothing_that_only_linux_has():
    hidden = ["fcntl", "resource", "pwd", "termios", "ipykernel", "trainshed.kernel.job"]
    source = f"""
import os, signal, socket, sys
import zmq, grpc, subprocess
sys.modules.update(dict.fromkeys({hidden}))
del os.fork, os.killpg, os.O_PATH, signal.SIGKILL, signal.SIGCHLD, socket.AF_UNIX
import trainshed.kernel.install, trainshed.kernel.proxy.main
"""
    subprocess.run([sys.executable, "-c", source], cwd=PACKAGE_HOME, check=True)


def test_a_kernel_that_waits_for_memory_answers_and_says_why(shed, gate, open_notebook):
    shed.start("--host-memory", "1G")
    shed.submit("--memory", "900M", *gate.command)
    gate.wait_for_job()
    notebook = open_notebook("--memory", "600M")
    assert notebook.ask(notebook.client.kernel_info())["language_info"]["name"] == "python"

    cell, behind = notebook.start("ran = True"), notebook.start("ran = True")
    notebook.wait_until(lambda: cell.stderr)
    assert re.match(r"trainshed: the kernel \(job 2\) is queued: .*600 MiB", cell.stderr)
    assert notebook.ask(notebook.client.complete("pri"))["matches"] == []
    notebook.manager.interrupt_kernel()
    assert "did not run" in notebook.finish(cell).error
    assert notebook.finish(behind).reply["status"] == "aborted"

    cell = notebook.start("'ran' in dir()")
    notebook.wait_until(lambda: cell.stderr)
    gate.open()
    assert notebook.finish(cell).value == "False"
    assert cell.reply["execution_count"] == 1


def test_a_kernel_that_cannot_start_says_why_in_the_cell(shed, open_notebook, tmp_path):
    shed.start("--host-memory", "1G")
    venv.create(tmp_path / "bare")
    for flags, reason in (
        (["--memory", "64G"], "64 GiB"),
        (["--python", tmp_path / "bare"], r"ipykernel.*\[missing_dependency\]"),
        (["--server", tmp_path / "nothing.sock"], "no server is running"),
    ):
        notebook = open_notebook(*flags)
        for _ in range(2):
            assert re.search(f"KernelCannotStart: .*{reason}", notebook.run("1").error)
        # Nothing is tried again until a cell asks.
        assert all(len(job["attempts"]) <= 6 for job in shed.json("list"))
        notebook.close()


def test_a_kernel_starts_once_its_server_is_there(shed, open_notebook):
    notebook = open_notebook("--server", shed.home / "server.sock")
    assert "no server is running" in notebook.run("1").error
    shed.start()
    assert notebook.run("6 * 7").value == "42"


def test_an_idle_kernel_gives_its_memory_back_unless_a_variable_is_unsaved(open_notebook):
    notebook = open_notebook("--idle-timeout", "1s")
    shed = notebook.shed
    kernel = notebook.run("import os; kept, lines = 5, (n for n in [1]); os.getpid()").value
    job = notebook.job_id
    # Nothing is meant to happen, so there is no event to wait for.
    time.sleep(3)
    assert notebook.run("del lines; os.getpid()").value == kernel

    shed.wait_for(job, lambda job: job["state"] == "queued")
    assert not is_alive(int(kernel))
    assert shed.json("devices")[0]["budgeted_bytes"] == 0
    assert notebook.ask(notebook.client.kernel_info())["implementation_version"]
    assert shed.status(job)["state"] == "queued"
    woken = notebook.run("kept")
    assert (woken.value, woken.reply["execution_count"]) == ("5", 3)
    assert "estored" not in woken.stderr

    shed.wait_for(job, lambda job: job["state"] == "queued")
    notebook.shed.cli("cancel", job)
    wait_until(lambda: notebook.run("1").reply["status"] == "ok")
    told = "".join(m["content"].get("text", "") for m in notebook.published)
    assert f"`%trainshed attach {job}` brings back kept and os." in told


def test_a_cancelled_kernel_is_replaced_and_its_variables_are_offered(open_notebook, gate):
    notebook = open_notebook()
    notebook.ok("kept = 5")
    job = notebook.job_id
    cell = notebook.start(f"open({str(gate)!r}).read()")
    gate.wait_for_job()
    notebook.shed.cli("cancel", job)
    assert re.match(r"KernelDied: .*cancel", notebook.finish(cell).error, re.IGNORECASE)
    after = notebook.run("'kept' in dir()")
    assert after.value == "False"
    assert f"`%trainshed attach {job}` brings back kept." in after.stderr
    assert "Restored kept" in notebook.ok(f"%trainshed attach {job}").stderr
    assert notebook.run("kept").value == "5"
    wait_until(lambda: job not in [other["id"] for other in notebook.shed.json("list")])


def test_a_kernel_whose_proxy_is_gone_is_reclaimed_after_its_lease(open_notebook):
    notebook = open_notebook("--lease", "3s")
    kernel = int(notebook.run("import os; os.getpid()").value)
    kill(notebook.pid)
    # Not `trainshed wait`, which would hold the lease itself.
    notebook.shed.wait_for(notebook.job_id, lambda job: job["state"] == "cancelled")
    assert not is_alive(kernel)


def test_restart_empties_the_namespace_and_an_empty_kernel_leaves_nothing(open_notebook):
    notebook = open_notebook()
    shed = notebook.shed
    notebook.ok("import atexit; kept = 5; atexit.register(lambda: open('exited', 'w').close());")
    notebook.manager.restart_kernel()
    notebook.client.wait_for_ready(TIMEOUT)
    cell = notebook.run("'kept' in dir()")
    assert (cell.value, cell.reply["execution_count"], cell.stderr) == ("False", 1, "")
    assert (shed.workdir / "exited").exists()

    notebook.run("exit")
    wait_until(lambda: not notebook.manager.is_alive())
    assert shed.json("list") == []
    wait_until(lambda: not list(shed.home.rglob("snapshot-*")))


def test_results_that_nobody_fetched_outlive_a_shutdown(open_notebook):
    notebook = open_notebook()
    shed = notebook.shed
    notebook.ok("import os; open(os.environ['TRAINSHED_OUTPUT_DIR'] + '/model', 'w').write('w')")
    job = notebook.job_id
    os.kill(notebook.pid, signal.SIGTERM)
    wait_until(lambda: not notebook.manager.is_alive())
    assert shed.wait(job)["state"] == "cancelled"
    shed.cli("fetch", job, "fetched")
    assert (shed.workdir / "fetched/model").read_text() == "w"


def test_the_proxy_ends_with_the_jupyter_that_started_it(shed):
    install_kernel(shed)
    source = """
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="trainshed", startup_timeout=120)
client.execute_interactive("1", output_hook=lambda _: None)
print(manager.provisioner.pid, flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", source],
        env=jupyter_environment(shed),
        cwd=shed.workdir,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as jupyter:
        proxy = int(jupyter.stdout.readline())
        assert [job["state"] for job in shed.json("list")] == ["running"]
        jupyter.kill()
    wait_until(lambda: not is_alive(proxy))
    assert shed.json("list") == []


def test_a_kernel_runs_in_an_uploaded_folder_that_hides_modules(shed, open_notebook):
    for name in ("zmq", "queue", "mine"):
        Path(shed.workdir, f"{name}.py").write_text("answer = 42")
    notebook = open_notebook("--upload", "--env", "FLAVOUR=lime")
    cell = notebook.run("import mine, os; mine.answer, os.environ['FLAVOUR']")
    assert cell.value == "(42, 'lime')"
    assert "the upload holds 3 files" in cell.stderr
