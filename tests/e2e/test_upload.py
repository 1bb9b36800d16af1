"""Private folders: --upload, --mount and fetch."""

import os
import subprocess

from harness import MIB, python, wait_until

LIST_FILES = ["sh", "-c", "find . -mindepth 1 ! -type d | LC_ALL=C sort"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(content))


def read(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def bytes_stored(shed):
    """What the server has written since it started, to files and sockets."""
    with open(f"/proc/{shed.server_pid()}/io") as counters:
        return int(dict(line.split(": ") for line in counters)["wchar"])


def test_the_job_gets_a_faithful_private_copy(shed):
    script = (
        '#!/bin/sh\ncat link caf*; test -d empty -a -f zero && echo "$WORD"; echo changed > a/b'
    )
    write(shed.workdir, {"go": script, "a/b": "1", os.fsdecode(b"caf\xe9 x"): "2", "zero": ""})
    (shed.workdir / "go").chmod(0o755)
    (shed.workdir / "empty").mkdir()
    (shed.workdir / "link").symlink_to("a/b")
    result = shed.cli("run", "--upload", "./go", env=shed.env | {"WORD": "inherited"})
    assert result.stdout == b"12inherited\n"
    assert b"trainshed: the upload holds 4 files" in result.stderr
    assert (shed.workdir / "a/b").read_text() == "1"


def test_ignored_files_stay_behind_and_are_named(shed):
    files = {
        ".gitignore": "*.log\n/data/\n*.csv\n",
        ".trainshedignore": "!labels.csv\r\nnotes\r\n",
        "src/.gitignore": "!keep.log\n",
    }
    names = ".git/HEAD a.log data/x labels.csv big.csv notes src/keep.log src/b.log src/data/y"
    write(shed.workdir, files | dict.fromkeys(names.split(), ""))
    result = shed.cli("run", "--upload", *LIST_FILES)
    sent = [*files, "labels.csv", "src/keep.log", "src/data/y"]
    assert result.stdout.decode().split() == sorted(f"./{name}" for name in sent)
    assert b"skipped .git/, a.log, big.csv, data/, notes, src/b.log\n" in result.stderr


def test_only_changed_content_is_sent(shed, gate):
    weights = os.urandom(8 * MIB)
    write(shed.workdir, {"weights": weights, "copy": weights, "code": "one"})
    first = shed.cli("submit", "--upload", "true")
    assert b"3 files (16 MiB); sending 2 files (8 MiB)" in first.stderr
    shed.wait(first.stdout.decode().strip())
    assert bytes_stored(shed) > 8 * MIB

    before = bytes_stored(shed)
    # It stays queued, so the server sends no worker a copy.
    again = shed.cli("submit", "--upload", "--after", shed.submit(*gate.command), "true")
    assert b"the server has all of it" in again.stderr
    assert bytes_stored(shed) - before < MIB
    write(shed.workdir, {"code": "two"})
    changed = shed.cli("run", "--upload", "cat", "code")
    assert changed.stdout == b"two"
    assert b"sending 1 file (3 B)" in changed.stderr


def test_the_copy_is_taken_at_the_submit(shed, gate):
    write(shed.workdir, {"code": "old"})
    job_id = shed.submit("--upload", "--after", shed.submit(*gate.command), "cat", "code")
    write(shed.workdir, {"code": "new"})
    gate.open()
    assert shed.logs(job_id, "-f").stdout == b"old"


def test_an_upload_survives_a_crash_of_the_server(shed):
    write(shed.workdir, {f"part{number}": os.urandom(MIB // 4) for number in range(400)})
    digest = ["sh", "-c", "cat part* | sha256sum"]
    shed.start()
    run = shed.spawn("run", "--upload", *digest)
    wait_until(lambda: bytes_stored(shed) > 2 * MIB)
    shed.kill_server()
    assert run.stdout.read() == subprocess.check_output(digest, cwd=shed.workdir)
    assert run.wait() == 0


def test_an_upload_over_the_limit_is_refused_before_it_is_sent(shed):
    shed.start("--max-upload", "1M")
    write(shed.workdir, {"data/big": os.urandom(4 * MIB), "train.py": "pass"})
    result = shed.cli("run", "--upload", "true", check=False)
    assert result.returncode == 125
    assert b"limit of 1 MiB (largest: data 4 MiB" in result.stderr
    assert bytes_stored(shed) < MIB
    assert shed.json("list") == []


def test_links_that_leave_the_folder_are_not_followed(shed, tmp_path):
    write(tmp_path, {"outside/secret": "secret", "work/kept": ""})
    (shed.workdir / "absolute").symlink_to(tmp_path / "outside")
    (shed.workdir / "relative").symlink_to("../outside/secret")
    os.mkfifo(shed.workdir / "pipe")
    result = shed.cli("run", "--upload", *LIST_FILES)
    assert result.stdout == b"./kept\n"
    for name in (b"absolute", b"relative", b"pipe"):
        assert b"trainshed: skipped " + name + b": " in result.stderr


def test_mounted_data_is_neither_uploaded_nor_fetched(shed):
    write(shed.workdir, {"data/x": "in place", "code": ""})
    script = "cat data/x; echo new > data/y; echo model > model"
    result = shed.cli("run", "--mount", "data:data", "sh", "-c", script)
    assert result.stdout == b"in place"
    assert b"the upload holds 1 file " in result.stderr
    assert (shed.workdir / "data/y").exists()
    fetch = shed.cli("fetch", shed.json("list")[0]["id"], "got")
    assert b"left behind" not in fetch.stderr
    assert os.listdir(shed.workdir / "got") == ["model"]


def test_fetch_brings_what_the_job_wrote_and_then_it_may_be_removed(shed):
    write(shed.workdir, {"same": "same", "edited": "old"})
    script = """
        printf new > edited; mkdir logs; printf 1 > logs/loss; ln -s logs/loss latest
        printf model > "$TRAINSHED_OUTPUT_DIR/model"; chmod +x edited
    """
    result = shed.cli("run", "--upload", "sh", "-c", script)
    job_id = shed.json("list")[0]["id"]
    assert result.stderr.decode().endswith(f"trainshed fetch {job_id}\n")
    assert shed.cli("remove", job_id, check=False).returncode == 125

    folder = shed.workdir / f"trainshed-{job_id}"
    write(folder, {"model": "stale", "mine": "kept"})
    assert shed.cli("fetch", job_id, check=False).returncode == 125
    assert read(folder)["model"] == "stale"
    assert shed.cli("fetch", "--overwrite", job_id).stdout == b""
    expected = {"edited": "new", "logs/loss": "1", "latest": "1", "model": "model", "mine": "kept"}
    assert read(folder) == expected
    assert (folder / "latest").is_symlink()
    assert os.access(folder / "edited", os.X_OK)
    shed.cli("remove", job_id)


def test_fetch_writes_through_no_link(shed, tmp_path):
    write(tmp_path, {"outside/model": "precious"})
    script = 'cd "$TRAINSHED_OUTPUT_DIR"; mkdir sub; printf a > model; printf b > sub/model'
    job_id = shed.wait(shed.submit("sh", "-c", script))["id"]
    folder = tmp_path / "got"
    folder.mkdir()
    (folder / "model").symlink_to(tmp_path / "outside/model")
    (folder / "sub").symlink_to(tmp_path / "outside")
    result = shed.cli("fetch", job_id, folder, check=False)
    assert result.returncode == 125
    assert b"it is a link" in result.stderr
    assert read(tmp_path / "outside") == {"model": "precious"}
    assert not shed.status(job_id)["results"]["fetched"]
    shed.cli("remove", "--force", job_id)


def test_fetch_reports_what_was_left_behind(shed, tmp_path):
    write(tmp_path, {"secret": "secret"})
    source = """
        import os, sys
        os.chdir(os.environ["TRAINSHED_OUTPUT_DIR"])
        os.symlink(sys.argv[1], "escape")
        open("model", "w").write("model")
    """
    job_id = shed.wait(shed.submit(*python(source, tmp_path / "secret")))["id"]
    result = shed.cli("fetch", job_id, "got", check=False)
    assert result.returncode == 125
    assert any(b"left behind" in line and b"escape" in line for line in result.stderr.splitlines())
    assert os.listdir(shed.workdir / "got") == ["model"]
    assert not shed.status(job_id)["results"]["fetched"]


def test_fetch_says_when_there_is_nothing(shed, gate):
    job_id = shed.submit(*gate.command)
    early = shed.cli("fetch", job_id, check=False)
    assert early.returncode == 125
    assert b"no results yet" in early.stderr
    gate.open()
    shed.wait(job_id)
    assert b"no stored results" in shed.cli("fetch", job_id).stderr
    assert os.listdir(shed.workdir) == []
