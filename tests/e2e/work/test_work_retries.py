"""A retry never makes things worse."""

import os
import shutil
import subprocess

import pytest

from harness import MIB, causes, python, wait_until
from work_jobs import CRASH, FIRST, fetched, output, refusal, run, shell, write

PLACES = pytest.mark.parametrize("place", ["--in-place", "--upload"])


@PLACES
def test_what_a_dead_attempt_wrote_is_kept_whole(shed, place):
    write(shed.workdir, {"data.txt": "not the job's"})
    script = f"""
        mkdir -p runs; echo "epoch $TRAINSHED_ATTEMPT" > runs/best.pt; cat data.txt
        echo new > part; mv part moved.pt
        echo "out $TRAINSHED_ATTEMPT" > "$TRAINSHED_OUTPUT_DIR/model"
        echo "saved $TRAINSHED_ATTEMPT" > "$TRAINSHED_CHECKPOINT_DIR/state"
        {CRASH}
    """
    job = run(shed, place, *shell(script))
    assert causes(job) == ["native_crash"] * 2
    assert job["attempts"][0]["kept_file_count"] == 4
    for number in (1, 2):
        assert fetched(shed, job["id"], "--attempt", number) == {
            "runs/best.pt": f"epoch {number}",
            "moved.pt": "new",
            "model": f"out {number}",
            "checkpoints/state": f"saved {number}",
        }
    assert fetched(shed, job["id"], "--attempt=1", "--checkpoints") == {"state": "saved 1"}
    assert "has no attempt 3" in refusal(shed, "fetch", "--attempt=3", job["id"])


def test_kept_files_are_safe_from_a_plain_remove(shed):
    job = run(shed, *shell(f"echo $TRAINSHED_ATTEMPT > best.pt; {CRASH}"))
    assert "fetch --attempt 1" in refusal(shed, "remove", job["id"])
    shed.cli("remove", "--force", job["id"])
    only_logged = run(shed, *shell(f"echo $TRAINSHED_ATTEMPT > train.log; {CRASH}"))
    shed.cli("remove", only_logged["id"])


def test_a_neighbours_files_are_not_taken_for_the_jobs(shed, gate):
    job_id = shed.submit(*shell(f'echo own > own.pt; {FIRST} || exit 0; cat "$1"; {CRASH}', gate))
    gate.wait_for_job()
    write(shed.workdir, {"theirs.pt": "of another job"})
    gate.open()
    assert causes(shed.wait(job_id)) == ["native_crash", "none"]
    assert fetched(shed, job_id, "--attempt=1") == {"own.pt": "own"}


def test_what_an_untraced_program_wrote_is_found_by_its_time(shed, tmp_path):
    # ldconfig is the one static program that every machine has, and -C makes it write a file.
    program = tmp_path / "static"
    shutil.copy(shutil.which("ldconfig", path="/sbin:/usr/sbin"), program)
    if (
        b"statically"
        not in subprocess.run(["ldd", program], capture_output=True, check=False).stdout
    ):
        pytest.skip("this machine's ldconfig is not linked statically")
    script = f'{FIRST} || exit 0; "$1" -X -i -C "$PWD/best.bin" -f /dev/null; {CRASH}'
    job = run(shed, *shell(script, program))
    shed.cli("fetch", "--attempt=1", job["id"], tmp_path / "got")
    assert (tmp_path / "got/best.bin").read_bytes() == (shed.workdir / "best.bin").read_bytes()


def test_an_attempt_that_starts_over_gets_an_empty_output_folder(shed):
    script = f"""
        cd "$TRAINSHED_OUTPUT_DIR"; ls
        echo $TRAINSHED_ATTEMPT | tee -a history > only-$TRAINSHED_ATTEMPT
        if {FIRST}; then {CRASH}; fi
    """
    job = run(shed, *shell(script))
    assert output(shed, job["id"]) == ""
    assert fetched(shed, job["id"]) == {"history": "2", "only-2": "2"}
    assert fetched(shed, job["id"], "--attempt=1") == {"history": "1", "only-1": "1"}


@pytest.mark.parametrize(
    "saved", ["$TRAINSHED_CHECKPOINT_DIR/s", "$TRAINSHED_OUTPUT_DIR/last.ckpt", "state.pt"]
)
def test_an_attempt_that_resumes_has_the_earlier_output(shed, saved):
    script = f"""
        if {FIRST}; then
            echo 1 > {saved}; echo early > "$TRAINSHED_OUTPUT_DIR/plot.png"; {CRASH}
        fi
        cat {saved}
    """
    job = run(shed, *shell(script))
    assert [attempt["resumed"] for attempt in job["attempts"]] == [False, True]
    assert fetched(shed, job["id"])["plot.png"] == "early"


def test_files_that_cannot_be_kept_allow_a_retry_only_with_checkpoints(shed):
    shed.start("--max-kept=1M")
    script = f"head -c {2 * MIB} /dev/urandom > best.pt; if {FIRST}; then {CRASH}; fi"
    job = run(shed, *shell(script))
    assert causes(job) == ["native_crash"]
    assert "best.pt would pass the server's --max-kept" in job["attempts"][0]["recovery"]
    assert causes(run(shed, "--checkpoint-dir=ckpt", *shell(script))) == ["native_crash", "none"]


def test_the_copies_of_a_job_that_goes_on_stay_within_the_limit(shed):
    shed.start("--max-kept=1M")
    script = f"""
        cd "$TRAINSHED_CHECKPOINT_DIR"; cat last 2>&1 >/dev/null
        head -c 400000 /dev/urandom > last; [ $TRAINSHED_ATTEMPT = 7 ] || {{ {CRASH}; }}
    """
    job = run(shed, *shell(script))
    assert causes(job) == ["native_crash"] * 6 + ["none"]
    kept = (shed.home / "jobs" / job["id"] / "attempts").rglob("last")
    assert sorted(path.parts[-3] for path in kept) == ["5", "6"]
    assert "made room" in refusal(shed, "fetch", "--attempt=1", job["id"])


@pytest.mark.parametrize("flags", [["--max-kept=1M"], []], ids=["the limit", "the disk"])
def test_no_copy_is_dropped_for_a_file_that_would_still_not_fit(mounted_shed, flags):
    shed = mounted_shed('mount -t tmpfs -o size=128m,mode=700 tmpfs "$TRAINSHED_HOME"')
    shed.start(*flags)
    script = f"""
        echo "of attempt $TRAINSHED_ATTEMPT" > best.pt
        cd "$TRAINSHED_CHECKPOINT_DIR"; cat last 2>&1 >/dev/null
        head -c {50 * MIB} /dev/urandom > last; [ $TRAINSHED_ATTEMPT = 3 ] || {{ {CRASH}; }}
    """
    job = run(shed, *shell(script))
    assert causes(job) == ["native_crash"] * 2 + ["none"]
    assert job["attempts"][1]["made_progress"]
    assert fetched(shed, job["id"], "--attempt=1") == {"best.pt": "of attempt 1"}


# $a is the attempt's number.
GETS_FURTHER = {
    "in a folder that was not named": "n=$(cat run/last.pt); mkdir -p run; echo x$n > run/last.pt",
    "outside its folder": "n=$(cat ../last.pt); echo x$n > ../last.pt",
    "in numbered folders": "cat step-*/w; mkdir step-$a; echo $a > step-$a/w",
    "through a link": "n=$(cat latest); echo x$n > e$a.pt; ln -sf e$a.pt latest",
    "in two equal files": "n=$(cat last.pt); echo $((n + 1)) | tee last.pt > best.pt",
    "in a text file": "n=$(cat state.json); echo x$n > state.json",
}


@pytest.mark.parametrize("step", GETS_FURTHER.values(), ids=GETS_FURTHER)
def test_a_job_that_resumes_and_gets_further_keeps_its_retries(shed, step):
    job = run(
        shed, "--retries=1", *shell(f"a=$TRAINSHED_ATTEMPT; {step}; [ $a = 5 ] || {{ {CRASH}; }}")
    )
    assert causes(job) == ["native_crash"] * 4 + ["none"]
    assert [attempt["made_progress"] for attempt in job["attempts"]] == [False] + [True] * 4


GOES_NOWHERE = {
    "never reads": "echo $a > last.pt",
    "rewrites its arguments": "cat last.pt args.json || echo 1 > last.pt; echo $a > args.json",
    "saves the same again": "cat last.pt; echo same > last.pt",
    "saves a copy": "cat last.ckpt || echo 1 > last.ckpt; cp last.ckpt last-v$a.ckpt",
    "reads the first copy": "cat last.ckpt || echo 1 > last.ckpt; echo x$a > last-v$a.ckpt",
    "reads only a cache": "cat tokens.bin || echo 1 > tokens.bin; echo $a > last.pt",
    "adds to a log": "cat last.pt train.log || echo 1 > last.pt; echo more >> train.log",
}


@pytest.mark.parametrize("step", GOES_NOWHERE.values(), ids=GOES_NOWHERE)
def test_a_job_that_only_repeats_itself_is_given_up(shed, step):
    job = run(
        shed,
        "--checkpoint-dir=out",
        *shell(f"cd out; exec 2>/dev/null; a=$TRAINSHED_ATTEMPT; {step}; {CRASH}"),
    )
    assert job["state"] == "failed"
    assert len(job["attempts"]) <= 3
    assert "same way twice" in job["attempts"][-1]["recovery"]


def test_kills_from_outside_use_up_retries_but_are_not_one_failure(shed):
    script = (
        "[ -e last.pt ] || echo 1 > last.pt; cat last.pt; [ $TRAINSHED_ATTEMPT = 3 ] || kill -9 $$"
    )
    assert causes(run(shed, *shell(script))) == ["killed", "killed", "none"]


def test_a_job_that_was_killed_before_it_could_resume_keeps_its_retries(shed):
    script = "echo 1 > epoch-$TRAINSHED_ATTEMPT.pt; [ $TRAINSHED_ATTEMPT = 3 ] || kill -9 $$"
    assert causes(run(shed, *shell(script))) == ["killed", "killed", "none"]


def test_a_first_save_that_holds_only_its_settings_is_set_aside(shed):
    script = f"""
        [ -d checkpoint-5 ] && exec cat checkpoint-5/model.bin
        mkdir checkpoint-5; echo {{}} > checkpoint-5/config.json; if {FIRST}; then {CRASH}; fi
    """
    assert causes(run(shed, *shell(script))) == ["native_crash", "user_error", "none"]


SAVER = """
    import os, pathlib, pickle, signal, sys
    layout, dies_in, dies_at = sys.argv[1], sys.argv[2], sys.argv[3]
    def parts(epoch):
        return {"files": [f"ckpt/{epoch}.pkl"], "one": ["ckpt/last.pkl"],
                "folders": [f"ckpt/checkpoint-{epoch}/{name}" for name in ("model", "state")]
                }[layout]
    def maybe_die(epoch, moment):
        if f"{os.environ['TRAINSHED_ATTEMPT']}:{epoch}" in dies_in and moment == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
    start = 0
    if saved := sorted(os.listdir("ckpt")):
        for name in parts(saved[-1].removeprefix("checkpoint-").removesuffix(".pkl")):
            start = pickle.loads(pathlib.Path(name).read_bytes())[0]
    print("from", start)
    for epoch in range(start + 1, 7):
        for name in parts(epoch):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            maybe_die(epoch, "folder")
            with open(name, "wb", buffering=0) as file:
                data = pickle.dumps((epoch, bytes(5000)))
                file.write(data[:100])
                maybe_die(epoch, "writing")
                file.write(data[100:])
            maybe_die(epoch, "between")
"""


@PLACES
@pytest.mark.parametrize(
    ("layout", "moment", "torn"),
    [
        ("files", "writing", "4.pkl"),
        ("folders", "writing", "checkpoint-4"),
        ("folders", "between", "checkpoint-4"),
        ("folders", "folder", "checkpoint-4"),
    ],
)
def test_a_torn_checkpoint_is_set_aside_for_one_more_try(shed, place, layout, moment, torn):
    job = run(shed, place, "--checkpoint-dir=ckpt", *python(SAVER, layout, "1:4", moment))
    assert causes(job) == ["killed", "user_error", "none"]
    assert f"without {torn}," in job["attempts"][1]["recovery"]
    assert output(shed, job["id"]) == "from 0\nfrom 3\n"


def test_a_torn_only_checkpoint_gives_way_to_the_one_that_was_kept(shed):
    job = run(
        shed,
        "--checkpoint-dir=ckpt",
        *python(
            SAVER.replace(
                "moment == dies_at", 'moment == ("between" if epoch == 2 else "writing")'
            ),
            "one",
            "1:2 2:4",
            "",
        ),
    )
    assert causes(job) == ["killed", "killed", "user_error", "none"]
    assert output(shed, job["id"]) == "from 0\nfrom 2\nfrom 2\n"


def test_a_whole_checkpoint_is_not_blamed_for_a_bug_in_resuming(shed):
    script = """
        import os, pathlib, signal
        saved = pathlib.Path("last.pt")
        if saved.exists():
            raise KeyError(saved.read_text())
        saved.write_text("optimizer")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job = run(shed, *python(script))
    assert causes(job) == ["killed", "user_error"]
    assert (shed.workdir / "last.pt").exists()


@pytest.mark.parametrize("check", ["mkdir run1 || exit 1", "[ -e run1 ] && exit 2; mkdir run1"])
def test_a_retry_that_trips_over_leftovers_ends_with_the_first_cause(shed, check):
    job = run(shed, *shell(f"{check}; {CRASH}"))
    assert causes(job) == ["native_crash"] * 2
    assert "SIGSEGV" in job["summary"]
    assert "tripped over run1" in job["summary"]


UNFINISHED = {
    "an open file": "exec 3> data.bin; echo half >&3",
    "a growing file": "echo 1 >> data.txt; echo 2 >> data.txt",
    "a series": "mkdir data.d; echo 1 > data.d/shard-1; echo 2 > data.d/shard-2",
}


@pytest.mark.parametrize("step", UNFINISHED.values(), ids=UNFINISHED)
def test_a_retry_that_skips_unfinished_work_is_no_success(shed, step):
    job_id = shed.submit(*shell(f"ls data.* && exit 0; {step}; {CRASH}"))
    assert shed.cli("wait", job_id, check=False).returncode != 0
    job = shed.status(job_id)
    assert causes(job) == ["native_crash"] * 2
    assert "neither read nor wrote data." in job["summary"]


ITEMS = """
    import glob, os, pathlib, sys
    pattern, is_done, *dies_in = sys.argv[1:]
    attempt = int(os.environ["TRAINSHED_ATTEMPT"])
    listed = glob.glob(pattern.format("*"))
    for item in "abcdef":
        path = pathlib.Path(pattern.format(item))
        if {"exists": path.exists, "listed": lambda: str(path) in listed, "no": bool}[is_done]():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            if f"{item}{attempt}" in dies_in:
                os.abort()
            file.write("whole")
"""


@pytest.mark.parametrize(
    ("pattern", "is_done", "dies_in"),
    [
        ("out/{}.npy", "exists", "c1"),
        ("out/{}.npy", "exists", "a1"),
        ("out/{}.npy", "exists", "f1"),
        ("out/{}.npy", "listed", "c1"),
        ("out/{}/result.json", "exists", "c1"),
        ("../out/{}.npy", "exists", "c1"),
    ],
)
def test_a_retry_that_passes_over_a_half_written_item_is_no_success(
    shed, pattern, is_done, dies_in
):
    job = run(shed, *python(ITEMS, pattern, is_done, dies_in))
    assert causes(job) == ["native_crash"] * 2
    assert pattern.format(dies_in[0]).removeprefix("..") in job["summary"]


def test_a_retry_that_does_every_item_again_succeeds(shed):
    assert causes(run(shed, *python(ITEMS, "out/{}.npy", "no", "c1"))) == ["native_crash", "none"]


@pytest.mark.parametrize(
    "name",
    [
        "runs/$(FIRST && echo brave-sky || echo calm-sea)/metrics.csv",
        "runs/$(date +%s%N)/metrics.csv",
        "runs/$([ -e runs/1.csv ] && echo 2 || echo 1).csv",
    ],
)
def test_a_retry_that_starts_over_under_another_name_succeeds(shed, name):
    script = f"""
        file={name.replace("FIRST", FIRST)}; mkdir -p $(dirname $file)
        exec 3> $file; echo 1,2 >&3; if {FIRST}; then {CRASH}; fi
    """
    assert causes(run(shed, *shell(script))) == ["native_crash", "none"]


def test_a_success_says_that_it_took_several_attempts(shed):
    job_id = shed.submit(*shell(f"[ -e tried ] && exit 0; echo yes > tried; {CRASH}"))
    assert b"attempt 2, after native_crash" in shed.cli("wait", job_id).stderr
    assert b"attempt 2, after native_crash" in shed.cli("status", job_id).stdout
    assert b"retried after native_crash" in shed.cli("list").stdout


def test_a_passing_error_is_retried_after_a_wait(shed):
    script = """
        import os, urllib.error
        if os.environ["TRAINSHED_ATTEMPT"] == "1":
            raise urllib.error.HTTPError("url", 503, "Service Unavailable", {}, None)
    """
    job = run(shed, *python(script))
    assert causes(job) == ["transient_io", "none"]
    assert "Retrying in 2s" in job["attempts"][0]["recovery"]


def test_the_files_of_an_attempt_that_lost_its_worker_are_kept_too(shed, gate):
    script = (
        f'echo $TRAINSHED_ATTEMPT > best.pt; {FIRST} || exit 0; echo $PPID > ../worker; cat "$1"'
    )
    job_id = shed.submit(*shell(script, gate))
    gate.wait_for_job()
    os.kill(int(wait_until((shed.workdir / "../worker").read_text)), 9)
    assert causes(shed.wait(job_id)) == ["worker_lost", "none"]
    assert fetched(shed, job_id, "--attempt=1") == {"best.pt": "1"}


def test_a_librarys_counter_elsewhere_on_the_machine_is_no_progress(shed, tmp_path):
    script = 'echo $(($(cat "$0") + 1)) > "$0"; kill -SEGV $$'
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/counter").write_text("0")
    job = run(shed, "--", "sh", "-c", script, tmp_path / "shared/counter")
    assert causes(job) == ["native_crash"] * 2
