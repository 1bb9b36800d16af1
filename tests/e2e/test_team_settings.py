"""What an operator sets: where settings come from, certificates, quotas, and what jobs may pick."""

import subprocess
import sys

import pytest

from harness import GIB, MIB, Gate


def test_a_flag_beats_a_variable_which_beats_the_file(shed):
    shed.home.mkdir()
    (shed.home / "server.conf").write_text(
        "# Ours.\nmax-queued = 11\nMAX_RUNNING=12\ncpus = 13  # all of them\n"
        "data-folder = near=data\ndata-folder = 'far=/srv/far away'\npython-env = old=/usr\n"
    )
    shed.env |= {"TRAINSHED_MAX_RUNNING": "22", "TRAINSHED_CPUS": "23"}
    shed.env |= {"TRAINSHED_PYTHON_ENV": "a=/opt/a:b=/opt/b"}
    shed.start("--cpus", 33)
    for _ in ("as started", "as a client starts it again"):
        server = shed.json("server", "status")
        limits = server["limits"]
        assert (limits["max_queued_jobs"], limits["max_running_jobs"], server["cpus"]) == (
            11,
            22,
            33,
        )
        assert [python["name"] for python in server["pythons"]] == ["a", "b"]
        assert server["data_folders"] == [
            {"name": "near", "path": str(shed.home / "data")},
            {"name": "far", "path": "/srv/far away"},
        ]
        shed.cli("server", "stop")
        shed.cli("list")


@pytest.mark.parametrize(
    ("flags", "file", "complaint"),
    [
        ([], "cpus = 2\nmax-jobs = 3", "given.conf:2: 'max-jobs' is not a setting"),
        ([], "retention = soon", "given.conf:1: retention: "),
        (["--config", "absent.conf"], "", "there is no settings file"),
        (["--listen", "8080"], "", "'8080' is not HOST:PORT"),
        (["--tls", "off"], "", "only loopback goes without TLS"),
        (["--tls-cert", "a.pem"], "", "go together"),
        (["--advertise", "box"], "", "--advertise needs --listen"),
        (["--data-folder", "/srv"], "", "is not NAME=PATH"),
        (["--python-env=a=/x", "--python-env=a=/y"], "", "'a' is given twice"),
    ],
)
def test_a_bad_setting_is_named(shed, flags, file, complaint):
    (shed.workdir / "given.conf").write_text(file)
    refused = shed.cli("server", "start", "--config", "given.conf", *flags, check=False)
    assert refused.returncode != 0
    assert complaint in refused.stderr.decode()


def test_a_port_that_is_taken_is_named(team, shed):
    team.listen()
    refused = shed.cli("server", "start", "--listen", team.address, check=False)
    assert f"listen on {team.address}: Address already in use" in refused.stderr.decode()


def test_the_operators_own_certificate(team):
    def make_pair(name):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
        command += f" -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(command.split(), cwd=team.workdir, check=True, capture_output=True)

    make_pair("ours")
    make_pair("other")
    flags = ["--listen=127.0.0.1:0", "--tls-cert=ours.pem", "--tls-key=other.key"]
    assert b"is not the key of" in team.cli("server", "start", *flags, check=False).stderr
    team.listen("--tls-cert", "ours.pem", "--tls-key", "ours.key")
    ann = team.user("ann")
    assert "." not in ann.env["TRAINSHED_TOKEN"]
    ann.env["TRAINSHED_CA_FILE"] = str(team.workdir / "ours.pem")
    assert ann.cli("run", "--", "echo", "hello").stdout == b"hello\n"


def test_a_server_that_is_not_root_says_that_users_share_its_account(team):
    team.listen()
    assert b"can read the others' files" in team.cli("user", "add", "ann").stderr
    assert b"can read the others' files" in team.cli("doctor").stdout
    ann, ben = team.user("ann"), team.user("ben")
    script = 'cat "$HOME/cache" 2>/dev/null; echo "$0" >"$HOME/cache"'
    seen = [
        user.cli("run", "--", "sh", "-c", script, word).stdout
        for user, word in ((ann, "a"), (ben, "b"), (ann, "c"))
    ]
    assert seen == [b"", b"", b"a\n"]


def refusal(team, *words):
    result = team.cli(*words, check=False)
    assert result.returncode != 0
    return result.stderr.decode()


def test_it_admits_a_second_user_only_if_they_trust_each_other(team):
    del team.env["TRAINSHED_USERS_TRUST_EACH_OTHER"]
    team.listen()
    team.cli("run", "--", "true")
    team.user("anne")
    team.cli("user", "revoke", "anne")
    ann = team.user("ann")
    team.user("ann", "--max-running=2")
    for words in (["ben"], ["ben", "--admin"], ["ben", "--no-token"], ["anne"]):
        said = refusal(team, "user", "add", *words)
        assert f"the jobs of ann and {words[0]} would share its Unix account" in said
        assert "run it as root" in said
        assert "--users-trust-each-other yes" in said
    assert [user["name"] for user in team.json("user", "list")] == ["ann", "anne"]

    # Her files stay when her tokens go.
    ann.cli("run", "--", "true")
    team.cli("user", "revoke", "ann")
    assert "ann and ben would share" in refusal(team, "user", "add", "ben")

    team.cli("server", "stop")
    assert "'maybe' is not yes or no" in refusal(
        team, "server", "start", "--users-trust-each-other=maybe"
    )
    team.listen("--users-trust-each-other=yes")
    team.user("ben").cli("run", "--", "true")


def test_of_users_who_are_added_at_once_one_is_admitted(team):
    del team.env["TRAINSHED_USERS_TRUST_EACH_OTHER"]
    team.listen()
    adding = [team.spawn("user", "add", f"user{number}") for number in range(8)]
    assert [process.wait() for process in adding].count(0) == 1


def test_it_does_not_listen_for_several_users_until_they_trust_each_other(team):
    team.listen()
    ann, _ = team.user("ann"), team.user("ben")
    team.cli("server", "stop")
    del team.env["TRAINSHED_USERS_TRUST_EACH_OTHER"]
    assert "ann and ben would share" in refusal(team, "server", "start")

    team.start("--max-running=1")
    team.cli("user", "revoke", "ben")
    team.cli("server", "stop")
    team.listen()
    ann.cli("run", "--", "true")


def test_users_take_turns_whoever_queued_first(team, gate, tmp_path):
    team.listen("--max-running", 1)
    ann, ben = team.user("ann"), team.user("ben")
    ann.submit(*gate.command)
    order = tmp_path / "order"
    jobs = [
        user.submit("--priority", priority, "--", "sh", "-c", f"echo {name} >>{order}")
        for user, name, priority in [(ann, "ann", 9)] * 3 + [(ben, "ben", 0)] * 2
    ]
    gate.open()
    team.cli("wait", *jobs)
    assert order.read_text().split() == ["ben", "ann", "ben", "ann", "ann"]


def test_a_quota_holds_back_only_its_owner_and_outlives_the_server(team, tmp_path):
    team.listen()
    ann = team.user("ann", "--max-running", 1, "--max-queued", 1, "--max-memory", "100M")
    ben = team.user("ben")
    team.kill_server()
    team.listen()
    assert b"quota is 100 MiB" in ann.cli("run", "--memory=101M", "--", "true", check=False).stderr
    ann.submit(*Gate(tmp_path / "gate").command)
    waiting = ann.submit("--", "true")
    assert "its owner may run 1 job at once" in ann.status(waiting)["wait_reason"]
    assert b"1 job waiting at once" in ann.cli("submit", "--", "true", check=False).stderr
    ben.cli("run", "--", "true")
    team.cli("user", "add", "ann", "--no-token", "--max-running", 0, "--max-memory", 0)
    assert ann.wait(waiting)["state"] == "succeeded"


def test_jobs_pick_from_the_pythons_and_data_that_are_named(team, tmp_path):
    for name in ("first", "second"):
        python = tmp_path / name / "bin/python"
        python.parent.mkdir(parents=True)
        python.write_text(f"#!/bin/sh\necho {name}\n")
        python.chmod(0o755)
    (tmp_path / "data/digits").mkdir(parents=True)
    (tmp_path / "data/digits/labels").write_text("0 1 2")
    pythons = [f"--python-env={name}={tmp_path / name}" for name in ("first", "second")]
    team.listen(*pythons, f"--data-folder=sets={tmp_path}/data/")
    ann = team.user("ann")

    assert ann.cli("run", "--", "python").stdout == b"first\n"
    assert ann.cli("run", "--python", "second", "--", "python").stdout == b"second\n"
    assert ann.cli("run", "--mount", "sets/digits:d", "--", "cat", "d/labels").stdout == b"0 1 2"
    assert ann.cli("run", "--workdir", "sets", "--", "ls").stdout == b"digits\n"
    for flag, complaint in (
        (f"--python={sys.executable}", b"it has first, second"),
        ("--mount=/etc:etc", b"in none of this server's data folders: sets"),
        ("--mount=sets/../first:up", b"in none of this server's data folders"),
        ("--workdir=other", b"it has sets"),
        ("--image=debian", b"cannot have an --image"),
    ):
        assert complaint in ann.cli("submit", flag, "--", "true", check=False).stderr, flag
    team.user("eve", "--admin").cli("run", "--mount=/etc:etc", "--", "true")


def test_in_a_container_the_host_is_as_large_as_its_limit(shed, tmp_path):
    """The cgroup's files are stand-ins, for both versions, since tests leave the host's alone."""

    def hold(size):
        for folder, stat in (
            (top, f"anon {size}\nfile {GIB}\n"),
            (top / "memory", f"total_rss {size}\n"),
        ):
            (folder / "memory.new").write_text(stat)
            (folder / "memory.new").replace(folder / "memory.stat")

    top = tmp_path / "sys/fs/cgroup"
    (top / "memory").mkdir(parents=True)
    (top / "memory.max").write_text(f"{GIB}\n")
    (top / "memory/memory.limit_in_bytes").write_text(f"{GIB}\n")
    hold(500 * MIB)
    shed.start("--sysfs", tmp_path / "sys")
    assert shed.json("server", "status")["host_memory_bytes"] == 768 * MIB
    job = shed.submit("--memory", "400M", "--", "true")
    assert "other programs hold 500 MiB" in shed.status(job)["wait_reason"]
    hold(100 * MIB)
    assert shed.wait(job)["state"] == "succeeded"
