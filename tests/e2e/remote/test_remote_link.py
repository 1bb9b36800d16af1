"""Every kind of client, from another network namespace, over TLS and a cable that is pulled."""

import contextlib
import json
import os
import select
import sys
import textwrap

import pytest
from two_hosts import SERVER, access

from harness import TIMEOUT, wait_until
from kernel_driver import SEGFAULT, Notebook, install_kernel
from package_index import Index
from remote_project import PACKAGE, PACKAGE_SOURCE, work_through_a_project

LINES = 30_000
# Half of its output comes before the gate, and the rest while nobody can hear it.
COUNT = f"""
import sys

def count(gate, runs):
    with open(runs, "a") as file:
        file.write("ran\\n")
    for number in range({LINES}):
        if number == {LINES // 2}:
            sys.stdout.flush()
            open(gate).read()
        print(number)
    sys.stdout.flush()
    with open(runs, "a") as file:
        file.write("counted\\n")
    return number
"""
WHOLE = "".join(f"{number}\n" for number in range(LINES))
HALF = WHOLE[: WHOLE.index(f"\n{LINES // 2}\n") + 1]

FOLLOW_AND_SUBMIT = """
import sys, threading, trainshed

client = trainshed.connect()
job = client.submit(count, args=sys.argv[1:], name="function", memory="200M")

def submit_in_the_dark():
    input()
    client.submit(["true"], name="late", memory="50M").result()

late = threading.Thread(target=submit_in_the_dark)
late.start()
for update in job.follow(["stdout"]):
    sys.stdout.buffer.write(b"".join(chunk.data for chunk in update.chunks))
    sys.stdout.flush()
print(job.result())
late.join()
"""


def read_until(pipe, text):
    seen = b""
    while text.encode() not in seen:
        assert select.select([pipe], [], [], TIMEOUT)[0], seen[-1000:]
        chunk = os.read(pipe.fileno(), 1 << 20)
        assert chunk, seen[-1000:]
        seen += chunk
    return seen.decode()


@pytest.fixture
def open_notebook(hosts):
    """Jupyter reaches the proxy by Unix sockets, so only the proxy is on the laptop's network."""
    with contextlib.ExitStack() as opened:

        def open_(person):
            install_kernel(person, "--memory", "400M")
            file = person.home.parent / "jupyter/kernels/trainshed/kernel.json"
            spec = json.loads(file.read_text())
            file.write_text(json.dumps(spec | {"argv": person.prefix + spec["argv"]}))
            notebook = Notebook(person, transport="ipc", ip=str(person.home.parent / "k"))
            opened.callback(notebook.close)
            return notebook

        yield open_


def listen(hosts):
    hosts.listen("--python-env", f"tests={sys.executable}", "--host-memory", "3G")


def test_all_clients_ride_out_a_cut_link(hosts, open_notebook, gate, tmp_path):
    listen(hosts)
    ann = hosts.person("ann")
    address, code = access(hosts, "ann")
    assert address.startswith(SERVER)
    assert "." in code, "the code holds no certificate"
    ann.cli("login", address, code)

    runs = {name: tmp_path / f"{name}.runs" for name in ("cli", "python", "function", "kernel")}
    (ann.workdir / "count.py").write_text(COUNT + "count(*sys.argv[1:])")
    clients = {
        tool: ann.using(tool).spawn(
            "run", "--name", tool, "--memory=200M", "python", "count.py", gate.path, runs[tool]
        )
        for tool in ("cli", "python")
    }
    clients["function"] = ann.using("script").spawn(
        COUNT + FOLLOW_AND_SUBMIT, gate.path, runs["function"], stdin=-1
    )
    notebook = open_notebook(ann)
    notebook.ok(COUNT)
    cell = notebook.start(f"last = count({str(gate)!r}, {str(runs['kernel'])!r})")
    notebook.wait_until(lambda: cell.stdout == HALF)
    heard = {name: read_until(client.stdout, HALF) for name, client in clients.items()}

    hosts.cut()
    gate.open()
    queued = notebook.start("last")
    clients["function"].stdin.write(b"\n")
    clients["function"].stdin.flush()
    for client in clients.values():
        read_until(client.stderr, f"lost the connection to {address}")
    notebook.wait_until(lambda: f"lost the connection to {address}" in cell.stderr)
    for job in hosts.json("list"):
        if job["name"] in clients:
            assert hosts.wait(job["id"])["state"] == "succeeded"
    hosts.mend()

    for name, client in clients.items():
        rest, said = client.communicate(timeout=TIMEOUT)
        assert client.returncode == 0, said.decode()
        assert heard[name] + rest.decode() == WHOLE + f"{LINES - 1}\n" * (name == "function")
    assert notebook.finish(cell).stdout == WHOLE
    assert notebook.finish(queued).value == str(LINES - 1)
    assert {file.read_text() for file in runs.values()} == {"ran\ncounted\n"}
    jobs = sorted((job["name"], job["owner"], len(job["attempts"])) for job in hosts.json("list"))
    assert jobs == [(name, "ann", 1) for name in sorted([*runs, "late"])]


@pytest.mark.release_only
@pytest.mark.parametrize("tool", ["cli", pytest.param("python", marks=pytest.mark.full)])
def test_a_project_is_prepared_trained_watched_and_debugged_from_afar(hosts, tmp_path, tool):
    index = Index(tmp_path / "index")
    index.add(PACKAGE, source=PACKAGE_SOURCE, needs=["torch"])
    index.serve(hosts)
    listen(hosts)
    ann = hosts.person("ann")
    ann.cli("login", *access(hosts, "ann"))

    def cut_the_link():
        follower = ann.spawn("logs", "-f", hosts.json("list", "--state=running")[0]["id"])
        read_until(follower.stdout, "half way")
        hosts.cut()
        read_until(follower.stderr, "lost the connection")
        hosts.mend()

    work_through_a_project(ann, cut_the_link, ann.prefix, ann.using(tool))


def test_two_users_kernels_are_apart(hosts, open_notebook):
    listen(hosts)
    people = {name: hosts.person(name) for name in ("ann", "ben")}
    for name, person in people.items():
        person.using("python").cli("login", *access(hosts, name))
        (person.workdir / "whose").write_text(name)
    notebooks = {name: open_notebook(person) for name, person in people.items()}
    for name, notebook in notebooks.items():
        notebook.ok(f"{name} = open('whose').read()")

    assert "KernelDied" in notebooks["ann"].run(SEGFAULT).error
    for name, notebook in notebooks.items():
        seen = notebook.run("[globals().get(name) for name in ('ann', 'ben')]").value
        assert seen == str([each if each == name else None for each in people])
        assert [job["owner"] for job in people[name].json("list")] == [name]
    assert len(people["ben"].json("list")[0]["attempts"]) == 1
    assert "no job" in people["ben"].refused("cancel", notebooks["ann"].job_id)

    hosts.cli("user", "revoke", "ann")
    wait_until(lambda: notebooks["ann"].run("pass").reply["status"] == "error")
    assert "revoked" in notebooks["ann"].run("ann").error
    assert notebooks["ben"].run("ben").value == "'ben'"


def test_the_cell_magic_runs_on_the_server(hosts):
    listen(hosts)
    ann = hosts.person("ann")
    address, ann.env["TRAINSHED_TOKEN"] = access(hosts, "ann")
    ann.env["IPYTHONDIR"] = str(ann.home.parent / "ipython")
    script = """
        import os, sys
        from IPython import InteractiveShell

        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "trainshed")
        shell.user_ns["numbers"] = [1, 2, 3]
        cell = "import os; total, network = sum(numbers), os.readlink('/proc/self/ns/net')"
        shell.run_cell_magic("trainshed", f"--server {sys.argv[1]} --memory 300M", cell)
        print(shell.user_ns["total"], shell.user_ns["network"] != os.readlink("/proc/self/ns/net"))
    """
    assert ann.using("script").cli(textwrap.dedent(script), address).stdout == b"6 True\n"


def test_an_address_that_leads_nowhere_is_explained(hosts):
    ann = hosts.person("ann")
    for tool in ("cli", "python"):
        refused = ann.using(tool).refused
        assert "nothing listens there" in refused("login", f"{SERVER}:7", "tsd_a_b")
        assert "there is no route to it" in refused("login", "198.51.100.1:7", "tsd_a_b")
    assert not ann.config.exists()
