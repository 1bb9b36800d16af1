"""The state folder: its format, its privacy, and what is removed from it when."""

import secrets
import shutil
import stat

from harness import wait_until

WRITE_RESULT = ["--", "sh", "-c", 'echo "$0" >"$TRAINSHED_OUTPUT_DIR/model"; echo trained']


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def files_holding(folder, text):
    return [path for path, (_, content) in snapshot(folder).items() if text.encode() in content]


def test_a_newer_format_is_refused_untouched(shed):
    shed.cli("run", "--", "true")
    shed.cli("server", "stop")
    (shed.home / "format").write_text("3\n")
    before = snapshot(shed.home)
    refused = shed.cli("list", check=False)
    assert refused.returncode == 125
    assert b"has format 3" in refused.stderr
    assert snapshot(shed.home) == before


def test_a_missing_store_is_reported_and_not_replaced(shed):
    shed.cli("run", "--", "echo", "kept")
    shed.cli("server", "stop")
    shutil.move(shed.home / "store", shed.home / "moved")
    assert b"store" in shed.cli("list", check=False).stderr
    shutil.rmtree(shed.home / "store", ignore_errors=True)
    shutil.move(shed.home / "moved", shed.home / "store")
    assert shed.logs("1").stdout == b"kept\n"


def test_the_state_folder_and_socket_are_the_owners_alone(shed):
    shed.home.mkdir(mode=0o755)
    shed.cli("server", "start", umask=0)
    assert stat.S_IMODE(shed.home.stat().st_mode) == 0o700
    assert stat.S_IMODE((shed.home / "server.sock").stat().st_mode) == 0o600


def test_removing_a_job_erases_its_secrets_log_and_results(shed):
    secret, weights = secrets.token_hex(16), secrets.token_hex(16)
    (shed.workdir / "weights").write_text(weights)
    script = (
        'cat weights; cp weights "$TRAINSHED_OUTPUT_DIR"; cp weights "$TRAINSHED_CHECKPOINT_DIR"'
    )
    job = shed.submit("--env", f"KEY={secret}", "--", "sh", "-c", script)
    shed.wait(job)
    shed.cli("server", "stop")
    assert files_holding(shed.home, secret)
    assert files_holding(shed.home, weights)

    shed.cli("remove", "--force", job)
    shed.cli("server", "stop")
    assert not files_holding(shed.home, secret)
    assert not files_holding(shed.home, weights)
    assert shed.submit("--", "true") != job


def test_removing_a_job_keeps_content_that_another_shares(shed):
    first, second = (shed.submit(*WRITE_RESULT, "same") for _ in range(2))
    shed.cli("wait", first, second)
    shed.cli("remove", "--force", second)
    shed.cli("server", "stop")
    shed.cli("fetch", first, "out")
    assert (shed.workdir / "out/model").read_text() == "same\n"


def test_retention_spares_live_jobs_and_unfetched_results(shed, gate):
    shed.start("--retention", "1s")
    live = shed.submit(*gate.command)
    unfetched = shed.submit(*WRITE_RESULT, "weights")
    shed.wait(unfetched)
    shed.submit("--", "echo", "nothing to fetch")

    def listed():
        return [job["id"] for job in shed.json("list")]

    wait_until(lambda: listed() == [unfetched, live])
    shed.cli("fetch", unfetched, "out")
    wait_until(lambda: listed() == [live])
    # The live job has printed nothing, but has a history of its memory.
    wait_until(lambda: {path.name for path in (shed.home / "logs").iterdir()} <= {live})
    code = shed.status(live)["spec"]["code"]
    wait_until(lambda: all(code[2:] in str(path) for path in snapshot(shed.home / "blobs")))
