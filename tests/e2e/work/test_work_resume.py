"""Checkpoints and results are the user's, to fetch and to resume from."""

import functools
import hashlib
import os
import sys

import pytest

from harness import GIB, MIB, causes, python, wait_until
from work_jobs import PACKAGES, fetched, output, python_cli, refusal, run, shell, tree_of, write

SAVE_AND_FAIL = """
    echo 5 > "$TRAINSHED_CHECKPOINT_DIR/step"; echo early > "$TRAINSHED_OUTPUT_DIR/plot"
    echo written > best.pt; exit 1
"""
SHOW = 'echo mended $(cat "$TRAINSHED_CHECKPOINT_DIR/step" "$TRAINSHED_OUTPUT_DIR/plot" best.pt)'


@pytest.fixture(params=["cli", "python"])
def cli(request, shed):
    return shed.cli if request.param == "cli" else functools.partial(python_cli, shed)


def resume(cli, *words):
    return cli("resume", *words).stdout.decode().strip()


@pytest.mark.parametrize("place", ["--in-place", "--upload"])
@pytest.mark.parametrize("folder", [[], ["--checkpoint-dir=ckpt"]])
def test_resume_goes_on_with_todays_code(shed, cli, place, folder):
    write(shed.workdir, {"train.sh": SAVE_AND_FAIL})
    first = run(shed, place, *folder, "--", "sh", "train.sh")["id"]
    cli("fetch", "--checkpoints", first, "../got")
    assert tree_of(shed.workdir / "../got") == {"step": "5"}
    write(shed.workdir, {"train.sh": SHOW})
    second = resume(cli, first)
    assert causes(shed.wait(second)) == ["none"]
    assert output(shed, second) == "mended 5 early written\n"
    assert causes(shed.wait(resume(cli, "--same-code", first))) == ["user_error"]
    shed.cli("remove", "--force", first)
    third = resume(cli, second)
    shed.wait(third)
    assert output(shed, third) == "mended 5 early written\n"


def test_resume_changes_only_what_it_is_told(shed, cli):
    flags = [
        "--name=run",
        "--memory=64M",
        "--priority=4",
        "--timeout=1500ms",
        "--env=A=1",
        "--env=B=1",
    ]
    first = run(shed, *flags, "--retries=0", "--", "true")["id"]
    shed.env["A"] = "the shell's"
    second = resume(
        cli,
        first,
        "--timeout=1m",
        "--priority=0",
        "--memory=96M",
        "--env=B=2",
        *shell("echo $A $B"),
    )
    spec = shed.wait(second)["spec"]
    assert output(shed, second) == "1 2\n"
    assert (spec["name"], spec["priority"], spec["timeout"], spec["retry"]["retries"]) == (
        "run",
        0,
        60,
        0,
    )
    assert [memory["minimum_bytes"] for memory in spec["memory"]] == [96 * MIB]


def test_resume_sends_the_jobs_own_folder_from_anywhere(shed, tmp_path):
    write(shed.workdir, {"train.sh": SAVE_AND_FAIL})
    first = run(shed, "--upload", "--", "sh", "train.sh")["id"]
    write(shed.workdir, {"train.sh": SHOW})
    second = shed.cli("resume", first, cwd=tmp_path).stdout.decode().strip()
    assert causes(shed.wait(second)) == ["none"]


def test_a_resumed_job_that_never_ran_passes_its_checkpoints_on(shed, gate):
    first = run(shed, *shell(SAVE_AND_FAIL))["id"]
    holder = shed.submit(*gate.command)
    assert "has not ended" in refusal(shed, "resume", holder)
    second = resume(shed.cli, first, "--after", holder)
    shed.cli("cancel", second)
    third = resume(shed.cli, second, *shell(SHOW))
    shed.wait(third)
    assert output(shed, third) == "mended 5 early written\n"


def test_resume_sets_aside_what_a_timeout_tore(shed):
    script = """
        import os, pickle, signal
        if saved := sorted(os.listdir("ckpt")):
            print(pickle.load(open("ckpt/" + saved[-1], "rb")))
        else:
            pickle.dump("whole", open("ckpt/1.pkl", "wb"))
            torn = open("ckpt/2.pkl", "wb")
            print("saving")
            signal.pause()
    """
    first = shed.submit("--upload", "--checkpoint-dir=ckpt", *python(script))
    shed.wait_for_output(first, "saving")
    shed.cli("cancel", "--force", first)
    shed.wait(first)
    second = resume(shed.cli, first)
    assert causes(shed.wait(second)) == ["user_error", "none"]
    assert output(shed, second) == "whole\n"


def test_another_user_gets_nothing_of_a_job(team):
    team.listen()
    ann, ben = team.user("ann"), team.user("ben")
    job_id = run(ann, *shell(SAVE_AND_FAIL))["id"]
    for command in (["resume"], ["fetch", "--checkpoints"], ["fetch", "--attempt=1"]):
        assert "no job" in refusal(ben, *command, job_id)
    assert "only its owner" in refusal(team, "resume", "--same-code", job_id)
    second = resume(ann.cli, job_id, *shell(SHOW))
    ann.wait(second)
    assert output(ann, second) == "mended 5 early written\n"


def test_neither_remove_nor_retention_drops_checkpoints_that_are_all_there_is(shed):
    shed.start("--retention=1s")
    save = 'echo 5 > "$TRAINSHED_CHECKPOINT_DIR/step"'
    failed, only = (run(shed, *shell(f"{save}; exit {status}"))["id"] for status in (1, 0))
    exported = run(shed, *shell(f'{save}; echo m > "$TRAINSHED_OUTPUT_DIR/model"'))["id"]
    fetched(shed, exported)
    wait_until(lambda: exported not in [job["id"] for job in shed.json("list")])
    for job_id in (failed, only):
        assert "fetch --checkpoints" in refusal(shed, "remove", job_id)
        assert fetched(shed, job_id, "--checkpoints") == {"step": "5"}
        shed.cli("remove", "--force", job_id)


def test_a_job_is_not_removed_before_another_has_its_files(shed, gate):
    first = run(shed, "--upload", *shell("echo m > model"))["id"]
    fetched(shed, first)
    shed.submit("--upload", "--after", first, "--after", shed.submit(*gate.command), "--", "true")
    assert "starts with the files of job 1" in refusal(shed, "remove", first)


def test_only_the_same_command_shares_a_checkpoint(shed):
    shed.env["PYTHONPATH"] = str(PACKAGES)
    write(
        shed.workdir,
        {
            "train.py": """
        import trainshed
        runs = (trainshed.checkpoint.load() or 0) + 1
        trainshed.checkpoint.save(runs)
        print(runs)
    """
        },
    )

    def runs(*flags, argument="a"):
        return int(
            shed.cli(
                "run", "--checkpoint-dir=ckpt", *flags, "--", sys.executable, "train.py", argument
            ).stdout
        )

    assert [runs(), runs(argument="b"), runs("--env=RATE=5"), runs("--env=MY_TOKEN=new")] == [
        1,
        1,
        1,
        2,
    ]
    resumed = resume(shed.cli, "1", "--", sys.executable, "train.py", "--more-epochs")
    shed.wait(resumed)
    assert output(shed, resumed) == "3\n"


def test_fetch_replaces_no_edit_unless_told_to(shed, cli):
    write(
        shed.workdir, {"edited": "old", "touched": "old", "ignored": "old", ".gitignore": "ignored"}
    )
    job_id = run(shed, "--upload", *shell("echo job | tee edited touched ignored made > fresh"))[
        "id"
    ]
    write(shed.workdir, {"edited": "mine", "touched": "old", "made": "mine"})
    result = cli("fetch", job_id, ".", check=False)
    assert result.returncode == 125
    assert b"edited since the submit: made" in result.stderr
    after = {"edited": "mine", "touched": "job", "ignored": "job", "made": "mine", "fresh": "job"}
    assert tree_of(shed.workdir) == after | {".gitignore": "ignored"}
    assert not shed.status(job_id)["results"]["fetched"]
    cli("fetch", "--overwrite", job_id, ".")
    cli("fetch", job_id, ".")
    assert (shed.workdir / "edited").read_text() == "job\n"


def test_results_are_right_for_swapped_folders_links_times_and_environments(shed, cli):
    write(shed.workdir, {"a/w": "1", "b/w": "2"})
    for folder in "ab":
        os.utime(shed.workdir / folder / "w", (1000, 1000))
    script = """
        mv a c; mv b a; mv c b; ln -s "$PWD/a/w" latest
        "$1" -m venv --without-pip env; echo m > env/model; mkdir .cache; echo x > .cache/x
    """
    job_id = run(shed, "--upload", *shell(script, sys.executable))["id"]
    cli("fetch", job_id, "../got")
    got = shed.workdir / "../got"
    assert tree_of(got) == {"a/w": "2", "b/w": "1", "latest": "2", "env/model": "m"}
    assert (got / "a/w").stat().st_mtime == (got / "a").stat().st_mtime == 1000


def test_a_sparse_result_keeps_its_holes(shed, cli):
    script = """
        cd "$TRAINSHED_OUTPUT_DIR"
        echo head > db; truncate -s 1T db; echo tail >> db; truncate -s +1G db
    """
    job_id = run(shed, *shell(script))["id"]
    cli("fetch", job_id, "got")
    with (shed.workdir / "got/db").open("rb") as db:
        assert db.read(5) == b"head\n"
        db.seek(1024 * GIB)
        assert db.read(5) == b"tail\n"
        info = os.fstat(db.fileno())
    assert (info.st_size, info.st_blocks < 1000) == (1025 * GIB + 5, True)
    shed.cli("remove", job_id)


def test_fetch_fails_if_anything_is_missing(shed, cli):
    job_id = run(
        shed, *shell('cd "$TRAINSHED_OUTPUT_DIR"; echo m > model; ln -s /etc/passwd away')
    )["id"]
    result = cli("fetch", job_id, "got", check=False)
    assert (result.returncode, tree_of(shed.workdir / "got")) == (125, {"model": "m"})
    assert b"away" in result.stderr


@pytest.mark.parametrize("then", ["make room", "cancel"])
def test_storing_results_on_a_full_disk_is_visible_and_loses_nothing(mounted_shed, then):
    shed = mounted_shed('mount -t tmpfs -o size=128m,mode=700 tmpfs "$TRAINSHED_HOME"')
    shed.start()
    filler = shed.outside(shed.home / "filler")
    filler.write_bytes(bytes(40 * MIB))
    job_id = shed.submit(
        "--upload", *shell(f"head -c {36 * MIB} /dev/urandom > model; sha256sum model")
    )
    shed.wait_for(job_id, lambda job: "waiting to store its results" in job["wait_reason"])
    if then == "make room":
        filler.unlink()
    else:
        shed.cli("cancel", "--force", job_id)
    job = shed.wait(job_id, timeout=30)
    assert (job["state"], job["results"]["unstored_count"]) == ("succeeded", int(then == "cancel"))
    shed.cli("fetch", job_id, "got")
    assert hashlib.sha256((shed.workdir / "got/model").read_bytes()).hexdigest() in output(
        shed, job_id
    )
