"""Sweeps, through the CLI."""

import collections
import signal
import time

import pytest

from harness import MIB, causes, python, wait_until

# It notes each start and each finish, and every seventh point crashes once on the way.
TRIAL = """
    import json, os, sys
    x, y = int(sys.argv[1]), int(sys.argv[2])
    def note(what):
        with open("notes", "a") as notes:
            notes.write(f"{what} {x} {y}\\n")
    note("start")
    if (x * 10 + y) % 7 == 3 and os.environ["TRAINSHED_ATTEMPT"] == "1":
        os.kill(os.getpid(), 11)
    if (x, y) == (19, 0):
        open(sys.argv[3]).read()
    with open(os.environ["TRAINSHED_METRICS"], "a") as metrics:
        print(json.dumps({"loss": abs(x - 12.3) + abs(y - 4.1) / 100}), file=metrics)
    note("finish")
"""
ECHO = ["--", "printf", "%s|%s", "{lr}", "{layers}"]


def sweep(shed, *words):
    return shed.cli("sweep", *words).stdout.decode().strip()


def axis(name, count):
    return f"--grid={name}=" + ",".join(map(str, range(count)))


def runs(shed, group, *flags):
    return shed.json("list", "--group", group, *flags)


def values(run):
    return tuple(each["value"] for each in run["spec"]["run"]["parameters"])


def refusal(shed, *words):
    result = shed.cli("sweep", *words, check=False)
    assert (result.returncode, result.stdout) == (125, b"")
    return result.stderr.decode()


@pytest.mark.release_only
def test_200_runs_with_crashes_and_a_server_kill_run_once_each_and_are_ranked(shed, gate):
    command = python(TRIAL, "{x}", "{y}", gate.path)
    command.insert(2, "-SE")
    group = sweep(shed, axis("x", 20), axis("y", 10), "--max-parallel=6", *command)
    assert group == "g1"
    notes = shed.workdir / "notes"
    wait_until(lambda: notes.exists() and notes.read_text().count("finish") >= 60)
    shed.kill_server()
    assert notes.read_text().count("finish") < 200
    gate.open()
    shed.cli("wait", group)

    points = [(x, y) for x in range(20) for y in range(10)]
    crashing = [(x, y) for x, y in points if (x * 10 + y) % 7 == 3]
    wanted = [f"{what} {x} {y}" for x, y in points for what in ("start", "finish")]
    wanted += [f"start {x} {y}" for x, y in crashing]
    assert collections.Counter(notes.read_text().splitlines()) == collections.Counter(wanted)
    assert shed.json("status", group)["summary"] == "200 runs: 200 succeeded."

    ranked = runs(shed, group, "--sort=loss")
    points.sort(key=lambda point: abs(point[0] - 12.3) + abs(point[1] - 4.1) / 100)
    assert [tuple(map(int, values(run))) for run in ranked] == points
    assert sum(causes(run) == ["native_crash", "none"] for run in ranked) == len(crashing)
    header, worst, *_ = shed.cli("list", "--group", group, "--sort=-loss").stdout.splitlines()
    assert header.split()[2:5] == [b"x", b"y", b"loss"]
    assert worst.split()[2:5] == [b"0", b"9", b"12.35"]


@pytest.mark.parametrize(
    "content",
    [
        b'lr,layers\n0.1,"64,64"\n0.01,a b\n',
        b'\xef\xbb\xbflr,layers\r\n0.1,"64,64"\r\n\r\n,\r\n0.01,a b',
        b"lr;layers\n\n0.1;64,64\n;\n0.01;a b\n",
        b'\xef\xbb\xbf{"lr": 0.1, "layers": "64,64"}\r\n\r\n{"layers": "a b", "lr": 0.01}\r\n',
    ],
    ids=["clean", "excel", "semicolons", "json"],
)
def test_how_the_file_was_saved_changes_nothing(shed, content):
    (shed.workdir / "points").write_bytes(content)
    group = sweep(shed, "--from=points", *ECHO)
    shed.cli("wait", group)
    printed = [shed.logs(run["id"]).stdout for run in runs(shed, group)]
    assert printed == [b"0.1|64,64", b"0.01|a b"]


def test_values_reach_arguments_names_and_variables_as_text(shed):
    value = "$(touch hit); {v} `x`"
    show = python("import os, sys; print(sys.argv[1], os.environ['V'], sep='|')", "{v}")
    group = sweep(shed, f'--grid=v="{value}",b', "--env=V=<{v}>", "--name=run {v}", *show)
    shed.cli("wait", group)
    first, second = runs(shed, group)
    assert shed.logs(first["id"]).stdout.decode() == f"{value}|<{value}>\n"
    assert second["name"] == "run b"
    assert "as code" in refusal(shed, f'--grid=v="{value}"', "--", "sh", "-c", "echo {v}")
    assert not (shed.workdir / "hit").exists()


def test_a_sweep_is_refused_whole_and_at_once(shed):
    shed.start()
    began = time.monotonic()
    huge = [axis(name, 1000) for name in "abcd"]
    assert "1000000000000" in refusal(shed, *huge, "--", "echo", "{a}{b}{c}{d}")
    assert time.monotonic() - began < 10
    assert "can never fit" in refusal(shed, axis("a", 3), "--memory=99T", "--", "echo", "{a}")
    assert "uses {b}" in refusal(shed, axis("a", 3), axis("b", 2), "--", "echo", "{a}")
    assert "nowhere.csv" in refusal(shed, "--from=nowhere.csv", *ECHO)
    assert shed.json("list") == []


def test_a_repeated_submit_gives_the_same_group_even_after_a_kill(shed):
    words = [axis("a", 3), "--idempotency-key=once", "--", "echo", "{a}"]
    group = sweep(shed, *words)
    shed.kill_server()
    assert sweep(shed, *words) == group
    assert len(shed.json("list")) == 3


def test_a_broken_sweep_stops_itself_and_goes_on_once_it_is_mended(shed):
    script = shed.workdir / "train.py"
    script.write_text("import sys\nraise KeyError(sys.argv[1])\n")
    command = ["--", python("")[1], "train.py", "{a}"]
    group = sweep(shed, axis("a", 40), "--max-parallel=2", *command)
    waited = shed.cli("wait", group, check=False)
    assert waited.returncode == 1
    assert b"5 runs from across the grid failed alike" in waited.stderr
    assert b"trainshed resume g1" in waited.stderr
    failed = {int(values(run)[0]) for run in runs(shed, group, "--state=failed")}
    assert {0, 39} <= failed
    assert len(failed) < 8

    script.write_text("")
    assert shed.cli("resume", group).stdout == b"g1\n"
    shed.cli("wait", group)
    assert sorted(int(values(run)[0]) for run in runs(shed, group)) == list(range(40))


def test_one_corner_that_fails_stops_nothing_and_only_it_is_resumed(shed):
    source = "import os, sys; sys.exit(int(sys.argv[1]) < 8 and not os.path.exists('mended'))"
    group = sweep(shed, axis("a", 16), "--max-parallel=1", *python(source, "{a}"))
    assert shed.cli("wait", group, check=False).returncode == 1
    assert shed.json("status", group)["summary"] == "16 runs: 8 succeeded, 8 failed."
    assert b"8 failed" in shed.cli("status", group).stdout
    succeeded = {run["id"] for run in runs(shed, group, "--state=succeeded")}
    (shed.workdir / "mended").touch()
    shed.cli("resume", group)
    shed.cli("wait", group)
    assert succeeded < {run["id"] for run in runs(shed, group)}
    assert len(shed.json("list")) == 24


def test_the_first_run_teaches_the_rest_their_budget(shed):
    hold = python("import sys, time; held = b'x' * (100 << 20); time.sleep(0.3)", "--width={a}")
    group = sweep(shed, "--grid=a=16,32,64", "--max-parallel=1", *hold)
    shed.cli("wait", group)
    first, *rest = (run["attempts"][0] for run in runs(shed, group))
    assert first["host_budget_source"] == "first_run"
    assert [attempt["host_budget_source"] for attempt in rest] == ["learned"] * 2
    assert all(100 * MIB < attempt["host_budget_bytes"] < 400 * MIB for attempt in rest)


def test_a_group_is_uploaded_once_and_is_fetched_and_removed_as_one(shed):
    (shed.workdir / "data").write_text("shared")
    write = python("import sys; open('out', 'w').write(open('data').read() + sys.argv[1])", "{a}")
    submitted = shed.cli("sweep", axis("a", 3), "--upload", *write)
    assert submitted.stderr.count(b"the upload holds") == 1
    shed.cli("wait", "g1")
    assert b"--force" in shed.cli("remove", "g1", check=False).stderr
    assert len(shed.json("list")) == 3
    shed.cli("fetch", "g1", "all")
    for run in runs(shed, "g1"):
        assert (shed.workdir / "all" / run["id"] / "out").read_text() == f"shared{values(run)[0]}"
    shed.cli("remove", "g1")
    assert shed.json("list") == []
    assert b"no group" in shed.cli("status", "g1", check=False).stderr


def test_a_group_is_suspended_and_cancelled_as_one(shed, gate):
    group = sweep(shed, axis("a", 6), "--max-parallel=2", "--env=A={a}", *gate.command)
    wait_until(lambda: shed.json("status", group)["running"] == 2)
    assert "--max-parallel is 2" in runs(shed, group, "--state=queued")[0]["wait_reason"]
    shed.cli("suspend", group)
    assert {run["wait_reason"] for run in runs(shed, group)} == {"suspended"}
    shed.cli("cancel", group)
    assert shed.cli("wait", group, check=False).returncode == 128 + signal.SIGTERM
    assert shed.json("status", group)["cancelled"] == 6
    assert sum(len(run["attempts"]) for run in runs(shed, group)) == 2


def test_runs_that_are_bound_by_the_cpu_share_it_unless_the_user_sized_their_pools(shed, gate):
    shed.start("--cpus=2")
    source = """
        import os, sys, threading
        print(os.environ.get("OMP_NUM_THREADS"), flush=True)
        waiter = threading.Thread(target=lambda: open(sys.argv[1]).read())
        waiter.start()
        while waiter.is_alive():
            pass
    """
    spin = python(source, gate.path, "--seed={seed}")
    first = sweep(shed, axis("seed", 2), *spin)
    for run in runs(shed, first):
        assert shed.wait_for_output(run["id"], "\n") == b"1\n"

    def is_held_back():
        probe = shed.status(runs(shed, sweep(shed, "--grid=seed=9", *spin))[0]["id"])
        shed.cli("cancel", "--force", probe["id"])
        shed.wait(probe["id"])
        return "waiting for a CPU" in probe["wait_reason"]

    wait_until(is_held_back)
    assert shed.cli("run", "--", "echo", "short").stdout == b"short\n"
    gate.open()
    shed.cli("wait", first)
    sized = sweep(shed, axis("seed", 2), "--env=OMP_NUM_THREADS=7", *spin)
    shed.cli("wait", sized)
    assert [shed.logs(run["id"]).stdout for run in runs(shed, sized)] == [b"7\n"] * 2
