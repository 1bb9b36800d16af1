"""A server that runs as root keeps its users' jobs apart, and away from its own files."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import causes, kill
from team import RootTeam, running
from terminal import Terminal
from webhook import Hook


@pytest.fixture
def root(tmp_path, descendants):
    with running(RootTeam(tmp_path), descendants) as team:
        team.listen("--tls", "on")
        yield team


def shell(user, script, *flags):
    return user.cli("run", *flags, "--", "sh", "-c", script).stdout.decode().split()


def test_a_job_has_its_owners_account_groups_and_home(root):
    script = """
        grep -E '^(Uid|Gid|Groups|CapPrm|CapEff):' /proc/self/status
        echo "$USER $HOME"; cat "$HOME/kept" 2>/dev/null; echo before >"$HOME/kept"
    """
    no_rights = ["CapPrm:", "0" * 16, "CapEff:", "0" * 16]
    ann, ben = root.user("ann"), root.user("benjamin", "--account", "ben")
    assert shell(ben, script) == [
        *("Uid:", *["61002"] * 4, "Gid:", *["61002"] * 4, "Groups:", "61002", "61100"),
        *(*no_rights, "ben", "/mnt/home/ben"),
    ]
    assert shell(ann, script)[-2:] == ["ann", "/mnt/state/homes/ann"]
    assert shell(ann, script)[-1] == "before"


def test_a_job_reaches_nothing_of_another_users_or_the_servers(root):
    ann, ben = root.user("ann"), root.user("ben")
    (ann.workdir / "code").write_text("ann's")
    script = 'echo x >"$HOME/file"; echo x >"$TRAINSHED_CHECKPOINT_DIR/file"; echo $$; sleep 1000'
    job = ann.submit("--", "sh", "-c", script)
    anns_pid = int(ann.wait_for_output(job, "\n").split()[-1])
    paths = [f"/mnt/state/{path.relative_to(root.home)}" for path in root.home.rglob("*")]
    assert {f"/mnt/state/jobs/{job}/work/code", "/mnt/state/tls/key.pem"} <= set(paths)
    assert {"/mnt/state/homes/ann/file", "/mnt/state/store/CURRENT"} <= set(paths)

    script = f"""
        for path in /mnt/state {" ".join(paths)} /proc/{anns_pid}/environ /proc/$PPID/environ \\
            /proc/$PPID/fd/4/assignment /etc/passwd; do
          if test -r $path || test -w $path; then echo $path; fi
        done
        for pid in {anns_pid} $PPID {root.server_pid()} $$; do kill -0 $pid && echo may-signal; done
    """
    # Workers' credentials guard that socket. The last two show that the script can succeed.
    assert shell(ben, script) == ["/mnt/state/workers/server.sock", "/etc/passwd", "may-signal"]


def test_no_link_of_a_job_is_followed_with_roots_rights(root):
    ann = root.user("ann")
    precious = root.outside("/mnt/precious")
    precious.mkdir(mode=0o700)
    (precious / "key").write_text('{"secret": 1}\n')
    script = """
        cd "$TRAINSHED_OUTPUT_DIR/.."
        test "$TRAINSHED_ATTEMPT" = 1 || exit 0
        rm -r output metrics checkpoints
        ln -s /mnt/precious output; ln -s /mnt/precious checkpoints; ln -s /mnt/precious/key metrics
        ln -s /mnt/precious/key work/key; ln -s /mnt/precious work/folder
        kill -SEGV $$
    """
    job = ann.submit("--", "sh", "-c", script)
    assert len(ann.wait(job)["attempts"]) == 2
    ann.cli("fetch", job, "out", check=False)
    fetched = [path for path in ann.workdir.rglob("*") if path.is_file()]
    assert not [path for path in fetched if b"secret" in path.read_bytes()]
    assert b"secret" not in ann.logs(job, "--metrics").stdout
    ann.cli("remove", "--force", job)
    assert not (root.home / "jobs" / job).exists()
    assert os.listdir(precious) == ["key"]
    assert (precious / "key").read_text() == '{"secret": 1}\n'

    refused = ann.cli("run", "--mount", "/mnt/precious/key:key", "--", "true", check=False)
    assert b"Permission denied" in refused.stderr


def test_commands_terminals_and_notifications_have_the_owners_account(root):
    ann, admin = root.user("ann"), root.user("eve", "--admin")
    with Hook() as hook:
        job = ann.submit(f"--notify={hook.url}", "--", "sleep", "1000")
        assert admin.cli("exec", job, "id", "-u").stdout == b"61001\n"
        terminal = Terminal(ann, "exec", "-it", job, "--", "sh", "-c", "id -u > $(tty)")
        assert (terminal.exit_status(), terminal.screen()) == (0, ["61001"])
        hook.may_answer.clear()
        ann.cli("cancel", job)
        hook.next_post()
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        to_hook = f"0100007F:{hook.server_port:04X}"
        assert [columns[7] for columns in sockets if columns[2] == to_hook] == ["61001"]


def test_no_job_runs_as_root(root):
    assert b"runs no job as root" in root.cli("run", "--", "true", check=False).stderr
    for words, complaint in (
        (["root"], b"is root or in its group"),
        (["ann", "--account", "root"], b"is root or in its group"),
        (["carl"], b"there is no Unix account 'carl'"),
    ):
        assert complaint in root.cli("user", "add", *words, check=False).stderr
    assert root.json("user", "list") == []
    admin = root.user("carl", "--admin")
    assert b"no Unix account" in admin.cli("run", "--", "true", check=False).stderr


def test_two_users_share_an_account_only_if_they_trust_each_other(root):
    root.user("ann")
    root.user("ben")
    for name in ("anna", "ben"):
        refused = root.cli("user", "add", name, "--account=ann", check=False)
        assert f"ann and {name} would share the Unix account 'ann'" in refused.stderr.decode()
    root.cli("server", "stop")
    root.listen("--users-trust-each-other=yes")
    assert shell(root.user("anna", "--account=ann"), "id -un") == ["ann"]


def test_a_key_that_jobs_could_read_is_refused(root):
    root.cli("server", "stop")
    shutil.copy(root.home / "tls/key.pem", root.outside("/mnt/key.pem"))
    root.outside("/mnt/key.pem").chmod(0o644)
    flags = ["--tls-key=/mnt/key.pem", "--tls-cert=/mnt/state/tls/certificate.pem"]
    refused = root.cli("server", "start", "--listen=127.0.0.1:0", *flags, check=False)
    assert b"every job could read the key /mnt/key.pem" in refused.stderr
    root.outside("/mnt/key.pem").chmod(0o600)
    root.listen(*flags)


def test_folders_that_were_given_to_root_go_to_their_owners(root):
    ann = root.user("ann")
    shell(ann, 'umask 077; echo kept >"$HOME/file"')
    root.cli("server", "stop")
    subprocess.run(["chown", "-R", "0:0", root.home], check=True)
    root.listen("--tls", "on")
    assert shell(ann, 'cat "$HOME/file"') == ["kept"]


def test_such_a_job_is_measured_and_outlives_its_server_and_its_worker(root):
    ann = root.user("ann")
    job = ann.submit(
        "--memory", "32M", "--retries", 0, "--", "sh", "-c", "head -c 1G /dev/zero | tail"
    )
    assert ann.wait(job)["attempts"][0]["cause"] == "host_oom"

    script = 'test "$TRAINSHED_ATTEMPT" = 2 && echo made >file && exit; echo $PPID; sleep 1000'
    job = ann.submit("--", "sh", "-c", script)
    worker = int(ann.wait_for_output(job, "\n").split()[-1])
    root.kill_server()
    root.listen("--tls", "on")
    kill(worker)
    assert causes(ann.wait(job)) == ["worker_lost", "none"]
    ann.cli("fetch", job, "out")
    assert (ann.workdir / "out/file").read_text() == "made\n"
