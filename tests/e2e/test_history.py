"""Listing and removing jobs, in a history of any length."""

import grpc

import trainshed
from harness import TIMEOUT
from trainshed.rpc.protocol import enum_number, message_class


def call(shed, method, **fields):
    with grpc.insecure_channel(f"unix:{shed.home}/server.sock") as channel:
        return channel.unary_unary(
            f"/trainshed.v1.JobService/{method}",
            lambda request: request.SerializeToString(),
            message_class(f"{method}Response").FromString,
        )(message_class(f"{method}Request")(**fields), timeout=TIMEOUT)


def pages(shed, *states):
    found, token = [], None
    while token != "":
        numbers = [enum_number("JobState", state) for state in states]
        page = call(shed, "ListJobs", page_size=2, page_token=token, states=numbers)
        found.append([int(job.id) for job in page.jobs])
        token = page.next_page_token
    return found


def test_pages_of_any_states_hold_each_job_once_and_newest_first(shed, gate):
    for command in ("true", "false", "true"):
        shed.wait(shed.submit("--", command))
    running = shed.submit(*gate.command)
    shed.cli("cancel", shed.submit("--after", running, "--", "true"))
    shed.submit("--after", running, "--", "true")
    shed.wait(shed.submit("--", "true"))
    assert pages(shed) == [[7, 6], [5, 4], [3, 2], [1]]
    assert pages(shed, "succeeded") == [[7, 3], [1]]
    assert pages(shed, "running", "failed") == [[4, 2]]
    assert pages(shed, "queued") == [[6]]
    shed.cli("remove", "3")
    assert pages(shed, "succeeded") == [[7, 1]]


def test_a_table_leaves_out_only_old_jobs_that_have_ended(shed, gate):
    shed.submit(*gate.command)
    first = shed.submit("--after", "1", "--", "true")
    with trainshed.connect(shed.home / "server.sock") as client:
        for _ in range(1001):
            client.submit(["true"], after=first, workdir=shed.workdir, live_code=True)
    shed.cli("cancel", first)

    table = shed.cli("list")
    ids = [line.split()[0] for line in table.stdout.splitlines()[1:]]
    assert ids == [b"%d" % number for number in [*range(1003, 3, -1), 1]]
    assert b"--all" in table.stderr
    assert len(shed.cli("list", "--all").stdout.splitlines()) == 1 + 1003
    assert len(shed.json("list")) == 1003


def test_variables_stay_for_as_long_as_any_job_has_them(shed):
    script = ["--env=KEY=hunter2", "--", "sh", "-c", "echo $KEY"]
    for _ in range(2):
        shed.cli("run", *script)
    [file] = (shed.home / "environments").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    shed.cli("remove", "1")
    again = shed.cli("rerun", "2").stdout.decode().strip()
    shed.wait(again)
    assert shed.logs(again).stdout == b"hunter2\n"

    shed.cli("server", "stop")
    content = file.read_bytes()
    file.unlink()
    assert b"it lacks environments/" in shed.cli("server", "start", check=False).stderr
    file.write_bytes(content)
    stray = file.with_name("left-by-a-crash")
    stray.write_bytes(content)
    shed.cli("remove", "2", again)
    assert not list(file.parent.iterdir())
