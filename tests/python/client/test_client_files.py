"""Uploads, results and the code's fingerprint."""

import hashlib
import os
import random
import subprocess

import pytest

import trainshed
from trainshed.files.content import EmptyFolder
from trainshed.files.folder import Folder
from trainshed.files.upload_plan import plan_upload
from trainshed.rpc.protocol import message_class


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(os.fsencode(content))


def planned(root):
    entries = plan_upload(root, [], 1 << 30).entries
    return {path for path, entry in entries.items() if not isinstance(entry, EmptyFolder)}


def test_an_attempt_speaks_of_changed_code_only_if_it_changed(client, user, gate):
    write(user.workdir, {"train.sh": "echo 1"})
    assert not client.submit(["sh", "train.sh"]).wait().attempts[0].evidence
    first = client.submit(["cat", gate])
    gate.wait_for_job()
    second = client.submit(["sh", "train.sh"], after=first)
    write(user.workdir, {"train.sh": "echo 2"})
    gate.open()
    second.wait()
    assert first.logs("notice") == ""
    assert "changed" in second.logs("notice")


def test_ignore_files_mean_what_they_mean_to_git(tmp_path):
    names = ["a", "b.log", "ab", "A1", "#x", "!y", "sp ", "[z]", "é", "a-"]
    pieces = [*names, "*", "**", "?", "a*", "*.log", "*a*b*", "[a-c]*", "[!a]*", "[[:upper:]]?"]
    pieces += ["\\#x", "\\!y", "sp\\ ", "\\[z]", "[z", "[]a]", "a[x-]", "d", "e", "***", "[c-a]"]
    folders = ["", "d/", "d/e/", "d/e/d/", "e/"]
    write(tmp_path, {folder + name: "" for folder in folders for name in names if name != "é"})
    git = ["git", "-C", tmp_path, "-c", "core.excludesFile=/dev/null"]
    subprocess.run([*git, "init", "-q", "--template="], check=True)
    for seed in range(150):
        rng = random.Random(seed)

        def line(rng=rng):
            start, end = rng.choice(["", "", "!", "/", "!/"]), rng.choice(["", "", "", "/", "  "])
            return start + "/".join(rng.choices(pieces, k=rng.choice([1, 1, 2, 3]))) + end

        files = (".gitignore", "d/.gitignore", ".git/info/exclude")
        rules = {file: "\n".join(line() for _ in range(4)) + "\n" for file in files}
        write(tmp_path, rules)
        listed = subprocess.check_output([*git, "ls-files", "-oz", "--exclude-standard"], text=True)
        kept = set(listed.split("\0")[:-1])
        assert planned(tmp_path) == kept, (seed, rules)
        if below := {path[4:] for path in kept if path.startswith("d/e/")}:
            assert planned(tmp_path / "d/e") == below, (seed, rules)


def test_no_pattern_takes_exponential_time(tmp_path):
    deep = "a/" * 30 + "a" * 200
    write(tmp_path, {deep: "", ".gitignore": "*a" * 40 + "*b\n" + "**/" * 20 + "b/*\n"})
    assert planned(tmp_path) == {deep, ".gitignore"}


def test_an_upload_is_the_one_that_the_cli_makes(client, user, said, tmp_path):
    ignores = {".gitignore": "*.csv\nruns/\n", ".trainshedignore": "!labels.csv\n"}
    kept = {"train.sh": "cat labels.csv data/x link > made", "labels.csv": "kept ", "\udce9": ""}
    write(
        user.workdir, ignores | kept | {"big.csv": "", "runs/1": "", "data/y": "", ".git/HEAD": ""}
    )
    write(tmp_path, {"server/x": "mounted "})
    (user.workdir / "train.sh").chmod(0o755)
    (user.workdir / "empty").mkdir()
    (user.workdir / "link").symlink_to("labels.csv")
    (user.workdir / "out").symlink_to("../server")
    os.mkfifo(user.workdir / "pipe")

    job = client.submit(["sh", "train.sh"], mount=f"{tmp_path}/server:data")
    job.result()
    assert said == [
        "the upload holds 5 files (62 B); sending 5 files (62 B)",
        "skipped .git/, big.csv, data/, runs/",
        "skipped out: it is a link to ../server, which could leave the folder",
        "skipped pipe: it is not a file, a folder or a link",
    ]
    theirs = user.submit("--mount", f"{tmp_path}/server:data", "--", "true")
    assert user.status(job.id)["spec"]["upload"] == user.status(theirs)["spec"]["upload"]
    assert not (user.workdir / "made").exists()
    assert [path.read_text() for path in job.fetch()] == ["kept mounted kept "]
    assert (user.workdir / f"trainshed-{job.id}/made").exists()
    assert job.status().results.fetched


def test_too_much_is_refused_before_it_is_sent(user):
    user.start("--max-upload", "2M")
    write(user.workdir, {"data/x": "x" * (3 << 20), "train.py": ""})
    with trainshed.connect() as client:
        with pytest.raises(trainshed.TrainshedError, match=r"limit of 2 MiB \(largest: data 3 MiB"):
            client.submit(["true"], upload=True)
        with pytest.raises(trainshed.TrainshedError, match="--max-upload"):
            client.submit(len, args=(bytearray(3 << 20),))


def test_the_state_folder_is_never_uploaded(user):
    write(user.home, {"secret": ""})
    write(user.workdir, {"train.py": ""})
    assert planned(user.home.parent) == {"work/train.py"}


def test_fetch_replaces_files_and_writes_through_no_link(client, tmp_path):
    script = 'cd "$TRAINSHED_OUTPUT_DIR"; mkdir e d; echo new | tee a d/b; chmod +x a; ln -s a c'
    job = client.submit(["sh", "-c", script])
    job.result()
    into, outside = tmp_path / "into", tmp_path / "outside"
    write(outside, {"precious": "old"})
    into.mkdir()
    (into / "a").symlink_to(outside / "precious")
    (into / "d").symlink_to(outside)
    with pytest.raises(trainshed.TrainshedError, match="it is a link or a file"):
        job.fetch(into, overwrite=True)
    assert [(p.name, p.read_text()) for p in outside.iterdir()] == [("precious", "old")]
    with pytest.raises(trainshed.ServerError):
        job.remove()

    (into / "d").unlink()
    job.fetch(into, overwrite=True)
    assert sorted(os.listdir(into)) == ["a", "c", "d", "e"]
    assert (into / "c").read_text() == (into / "d/b").read_text() == "new\n"
    assert os.access(into / "a", os.X_OK)
    job.remove()


@pytest.mark.parametrize("path", ["../x", "/x", "a/../../x", "a//x", "", "x\0"])
def test_no_path_leaves_its_folder(tmp_path, path):
    with pytest.raises(trainshed.TrainshedError, match="could leave"):
        Folder(tmp_path / "into").make_file(path, [(0, b"x")], 1)
    assert list(tmp_path.rglob("*")) == [tmp_path / "into"]


@pytest.mark.parametrize("target", ["/x", "../../x", "b/../../x", ""])
def test_no_link_leaves_its_folder(tmp_path, target):
    with pytest.raises(trainshed.TrainshedError, match="could leave"):
        Folder(tmp_path).make_link("a/link", target)


def test_a_damaged_result_replaces_nothing(remote, relay, tmp_path):
    job = remote.submit(["sh", "-c", "printf weights > model"])
    job.result()
    write(tmp_path, {"into/model": "earlier"})
    good, bad = (message_class("ReadFileResponse")(data=data) for data in (b"weights", b"weighty"))
    relay.on_response["ReadFile"] = lambda message: message.replace(
        good.SerializeToString(), bad.SerializeToString()
    )
    with pytest.raises(trainshed.ServerError, match=hashlib.sha256(b"weights").hexdigest()):
        job.fetch(tmp_path / "into", overwrite=True)
    assert [path.read_text() for path in (tmp_path / "into").iterdir()] == ["earlier"]
    assert not job.status().results.fetched
