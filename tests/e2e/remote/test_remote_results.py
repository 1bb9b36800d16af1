"""A running job's files, and results that go from one job to another."""

import pytest

from harness import Gate, causes, wait_until
from work_jobs import fetched, output, run, shell, tree_of, write


def test_whole_files_are_fetched_from_a_running_job_and_half_written_ones_are_not(shed, me, gate):
    script = f"""
        mkdir -p run; echo best >run/best.pt; echo other >notes.txt
        exec 3>run/last.pt 4>>train.log; echo half >&3; echo line >&4
        cat {gate}; echo rest >&3; echo better >run/best.pt
    """
    job = shed.submit("--upload", *shell(script))
    gate.wait_for_job()
    lines = me.cli("ls", job, "run").stdout.decode().splitlines()
    assert [line.partition(" run/")[2].split(maxsplit=1) for line in lines if ".pt" in line] == [
        ["best.pt"],
        ["last.pt", "(being written)"],
    ]
    assert fetched(me, job, "--only", "best.*") == {"run/best.pt": "best"}
    assert "last.pt is not whole yet" in me.refused("fetch", job, "../got")
    got = shed.workdir / "../got"
    assert tree_of(got) == {"run/best.pt": "best", "notes.txt": "other", "train.log": "line"}

    # What was fetched early is no edit of the user's, and the job still counts as not fetched.
    gate.open()
    assert not shed.wait(job)["results"]["fetched"]
    me.cli("fetch", job, got)
    assert [tree_of(got)[f"run/{name}.pt"] for name in ("best", "last")] == ["better", "half\nrest"]


def test_checkpoints_are_fetched_from_a_job_that_runs_in_place(shed, me, gate):
    job = shed.submit(*shell(f'echo 7 >"$TRAINSHED_CHECKPOINT_DIR/step"; cat {gate}'))
    gate.wait_for_job()
    assert b"step" in me.cli("ls", "--checkpoints", job).stdout
    assert fetched(me, job, "--checkpoints") == {"step": "7"}


def test_no_path_and_no_link_leads_out_of_the_jobs_folder(shed, me, gate, tmp_path):
    write(tmp_path, {"outside/key": "secret"})
    script = f"ln -s {tmp_path}/outside folder; ln -s {tmp_path}/outside/key file; cat {gate}"
    job = shed.submit("--upload", *shell(script))
    gate.wait_for_job()
    for path in ("..", "../unpacked", "/etc/passwd", "folder/key", "folder/*", "../../*/*"):
        assert "matches" in me.refused("ls", job, path)
        assert "matches" in me.refused("fetch", "--only", path, job, "../got")
    me.cli("fetch", job, "../got", check=False)
    got = [path for path in (shed.workdir / "../got").glob("*") if not path.is_symlink()]
    assert got == []


def test_readers_wait_for_results_and_share_one_read_only_copy(shed, me, gate):
    prep = shed.submit("--upload", *shell(f"cat {gate}; mkdir set; echo rows >set/train"))
    script = "cat in/data/set/train; stat -c '%i %a' in/data/set/train; echo model >out"
    readers = [me.submit("--input", f"{prep}:in/data", *shell(script)) for _ in range(2)]
    assert f"job {prep}" in shed.status(readers[0])["wait_reason"]
    gate.open()
    assert [causes(shed.wait(reader)) for reader in readers] == [["none"]] * 2
    first, second = (output(shed, reader).split() for reader in readers)
    assert first == second
    assert (first[0], int(first[2], 8) & 0o222) == ("rows", 0)
    assert fetched(shed, readers[0]) == {"out": "model"}


def test_what_one_reader_spoils_is_whole_for_the_next(shed):
    prep = run(shed, "--upload", *shell("echo rows >train"))["id"]
    spoil = "chmod -R u+w data/; echo spoilt >data/train; touch data/stray"
    shed.cli("run", f"--input={prep}:data", *shell(spoil))
    assert shed.cli("run", f"--input={prep}:data", *shell("grep -r . data/; ls data/")).stdout == (
        b"data/train:rows\ntrain\n"
    )
    assert fetched(shed, prep) == {"train": "rows"}


def test_a_job_whose_input_failed_never_runs(shed, me, gate):
    prep = shed.submit("--upload", *shell(f"cat {gate}; false"))
    early = me.submit(f"--input={prep}:data", "true")
    gate.open()
    reader = shed.wait(early)
    assert (reader["state"], reader["attempts"]) == ("cancelled", [])
    assert "could never start" in me.refused("submit", f"--input={prep}:data", "true")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--input=7"], "ID:NAME"),
        (["--input=99:data"], "99"),
        (["--input=1:../data"], "../data"),
        (["--input=1:data", "--in-place"], "--in-place"),
    ],
)
def test_a_bad_input_is_refused(shed, me, flags, complaint):
    shed.cli("run", "true")
    assert complaint in me.refused("submit", *flags, "true")


def test_results_are_kept_for_as_long_as_a_reader_needs_them(shed, gate, tmp_path):
    shed.start("--retention=1s")
    later = Gate(tmp_path / "later")
    first = shed.submit(*later.command)
    prep = shed.submit("--upload", *shell(f"cat {gate}; echo rows >train"))
    reader = shed.submit(f"--after={first}", f"--input={prep}:data", "cat", "data/train")
    gate.open()
    assert fetched(shed, shed.wait(prep)["id"]) == {"train": "rows"}
    assert f"job {reader}" in shed.cli("remove", prep, check=False).stderr.decode()
    # This one ended later, so retention has had its turn at the other.
    bystander = shed.submit("true")
    wait_until(lambda: bystander not in [job["id"] for job in shed.json("list")])
    follower = shed.spawn("logs", "-f", reader)
    assert b"waiting" in follower.stderr.readline()
    later.open()
    assert follower.stdout.read() == b"rows\n"
    wait_until(lambda: not shed.json("list"))
    wait_until(lambda: not [p for p in shed.home.glob("jobs/caches/*/results-*") if p.is_dir()])


def test_many_small_files_go_there_and_back(shed, me):
    files = {f"part{n % 7}/{n}.txt": str(n % 900) for n in range(1200)} | {"empty": ""}
    write(shed.workdir, files)
    job = me.submit("--upload", *shell("mkdir out; cp -r part* empty out; sed -i s/$/!/ out/*/*"))
    shed.wait(job)
    assert fetched(me, job) == {f"out/{path}": text and f"{text}!" for path, text in files.items()}
