"""A job's end is posted to a URL, here that of a server on loopback."""

import base64
import subprocess

import pytest

from harness import python, wait_until
from webhook import Hook
from work_jobs import run

SECRET = "T0KEN-of-the-hook"


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


def notification_of(shed, job):
    return wait_until(lambda: (said := shed.status(job)["notification"]) != "pending" and said)


def test_the_end_and_its_cause_are_posted_as_text_and_the_url_is_never_shown(shed, me, hook):
    flags = (f"--notify={hook.url}/{SECRET}%2F?z=1&a=%26", "--name=<!channel> & co")
    job = shed.wait(me.submit(*flags, *python("{}['label']")))
    path, headers, body = hook.next_post()
    assert path == f"/{SECRET}%2F?z=1&a=%26"
    assert body["message"] == f"Job 1 (<!channel> & co) failed with user_error: {job['summary']}"
    assert "KeyError" in body["message"]
    assert body["text"].startswith("Job 1 (&lt;!channel&gt; &amp; co) failed")
    assert (headers["Content-Type"], headers["X-Message"]) == ("application/json", "{{.message}}")
    assert notification_of(shed, "1") == "sent"
    shown = [shed.cli("status", "1").stdout, shed.logs("1").stderr, shed.json("list")]
    assert SECRET not in str(shown) + shed.server_log()
    shed.cli("remove", "1")
    shed.cli("server", "stop")
    files = [path for path in shed.home.rglob("*") if path.is_file() and path.name != "reserve"]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_it_is_posted_once_whenever_the_server_dies(shed, hook, gate):
    job = shed.submit(f"--notify={hook.url}", *gate.command)
    gate.wait_for_job()
    shed.kill_server()
    hook.may_answer.clear()
    gate.open()
    shed.wait(job)
    assert hook.next_post()[2]["message"] == "Job 1 succeeded."
    shed.kill_server()
    assert shed.status(job)["notification"] == "pending"
    hook.may_answer.set()
    assert notification_of(shed, job) == "sent"
    shed.kill_server()
    assert notification_of(shed, run(shed, f"--notify={hook.url}", "true")["id"]) == "sent"
    assert hook.next_post()[2]["message"] == "Job 2 succeeded."
    assert hook.posts.empty()


def test_a_job_that_never_ran_is_announced_too(shed, hook, gate):
    job = shed.submit("--after", shed.submit(*gate.command), f"--notify={hook.url}", "true")
    shed.cli("cancel", job)
    assert hook.next_post()[2]["message"].startswith("Job 2 was cancelled")


def test_a_busy_receiver_is_tried_again_and_one_that_refuses_or_redirects_is_not(shed, hook):
    for statuses, outcome in (
        ([503, 200], "sent"),
        ([404], "not sent: the answer was HTTP 404"),
        ([307], "not sent: the answer was HTTP 307"),
    ):
        hook.statuses[:] = statuses
        job = run(shed, f"--notify={hook.url}", "true")
        assert (job["state"], notification_of(shed, job["id"])) == ("succeeded", outcome)
        assert len([hook.next_post() for _ in statuses]) == len(statuses)
        assert hook.posts.empty()


def test_https_is_verified_and_a_login_is_sent(shed, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -noenc -newkey rsa:2048 -subj /CN=localhost"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True)
    with Hook(certificate, key) as hook:
        url = hook.url.replace("127.0.0.1", "ann:p%40ss@localhost")
        untrusting = run(shed, f"--notify={url}", "true")["id"]
        assert "verification failed" in notification_of(shed, untrusting)
        assert hook.posts.empty()
        run(shed, f"--notify={url}", f"--env=SSL_CERT_FILE={certificate}", "true")
        login = hook.next_post()[1]["Authorization"].removeprefix("Basic ")
        assert base64.b64decode(login) == b"ann:p@ss"


@pytest.mark.parametrize("url", ["ftp://localhost/", "localhost/", "http://localhost/a\r\nb: "])
def test_a_bad_url_is_refused_without_being_quoted(me, url):
    said = me.refused("submit", f"--notify={url}{SECRET}", "true")
    assert ("https://HOST/PATH" in said, SECRET in said) == (True, False)
