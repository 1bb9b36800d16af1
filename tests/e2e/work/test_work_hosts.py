"""Saved settings, home folders that hosts share, and logouts."""

import subprocess

import pytest

from harness import causes
from private_mounts import namespaces_work
from work_jobs import python_cli, refusal, write

DAY = 86400


def test_a_start_keeps_the_saved_settings_and_new_flags_keep_the_retention(shed):
    def restart(*flags):
        shed.cli("server", "stop")
        shed.start(*flags)
        limits = shed.json("server", "status")["limits"]
        return limits["retention"] / DAY, limits["max_queued_jobs"]

    assert restart("--retention=90d", "--max-queued=7") == (90, 7)
    assert restart() == (90, 7)
    assert restart("--max-log=1G") == (90, 100_000)
    assert restart("--retention=1d") == (1, 100_000)


def test_a_duration_that_could_be_months_is_refused(shed):
    assert "minutes or months" in refusal(shed, "server", "start", "--retention=3M")
    assert (
        b"minutes or months"
        in python_cli(shed, "submit", "--timeout=3M", "true", check=False).stderr
    )
    assert shed.status(shed.submit("--timeout=1H30M", "true"))["spec"]["timeout"] == 5400


def test_a_second_host_leaves_the_firsts_jobs_alone(shed, gate):
    if not namespaces_work():
        pytest.skip("this machine does not let users make namespaces")

    def on_second_host(*command):
        enter = ["unshare", "--map-root-user", "--uts", "sh", "-ec", 'hostname second; "$@"', "sh"]
        return subprocess.run([*enter, *command], env=shed.env, capture_output=True, check=False)

    job_id = shed.submit(*gate.command)
    gate.wait_for_job()
    # Another host cannot reach this one's socket, so to it no server seems to run.
    shed.cli("server", "stop")
    refused = on_second_host("trainshed", "list")
    assert refused.returncode == 125
    assert b"which has 1 running job" in refused.stderr
    gate.open()
    assert causes(shed.wait(job_id)) == ["none"]
    shed.cli("server", "stop")
    assert on_second_host("sh", "-ec", "trainshed status 1; trainshed server stop").returncode == 0


@pytest.mark.parametrize("manager_works", [True, False])
def test_the_server_leaves_a_login_that_logind_would_kill(shed, tmp_path, manager_works):
    """With stand-ins for systemd's commands, as only a real login has a session."""
    may = "" if manager_works else "exit 1"
    programs = {
        "loginctl": f"""#!/bin/sh
            case "$*" in
              show-session) printf 'KillUserProcesses=yes\\nRemoveIPC=yes\\n' ;;
              show-user*) [ -e {tmp_path}/lingers ] && echo Linger=yes || echo Linger=no ;;
              *enable-linger) {may}
                touch {tmp_path}/lingers ;;
            esac
        """,
        "systemd-run": f"""#!/bin/sh
            {may}
            echo "$*" >> {tmp_path}/scopes; while [ "$1" != -- ]; do shift; done; shift; exec "$@"
        """,
    }
    write(tmp_path / "bin", programs)
    for name in programs:
        (tmp_path / "bin" / name).chmod(0o755)
    shed.env |= {"PATH": f"{tmp_path}/bin:{shed.env['PATH']}", "XDG_SESSION_ID": "7"}
    rows = shed.cli("doctor").stdout.decode().splitlines()
    [logout] = [row for row in rows if row.startswith("logout")]
    assert any(row.startswith("shared memory") for row in rows)
    assert logout.split()[1] == ("yes" if manager_works else "no")
    if manager_works:
        assert "--user --scope" in (tmp_path / "scopes").read_text().splitlines()[-1]
        assert "trainshed-server --detach" in (tmp_path / "scopes").read_text()
    else:
        assert "enable-linger" in logout
