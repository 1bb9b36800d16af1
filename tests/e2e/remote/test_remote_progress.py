"""What `list`, `status` and `logs` show of scripts that know nothing of Trainshed."""

import json
import re
import shutil
import subprocess

import pytest

from harness import ROOT, causes, python
from work_jobs import CRASH, FIRST, output, run, shell, write

SCRIPTS = ROOT / "tests/e2e/work/scripts"


def progress_of(job):
    return job["attempts"][-1].get("progress", {}) if job["attempts"] else {}


def curve(shed, job, name):
    reports = map(json.loads, output(shed, job, "--metrics").splitlines())
    return [(report.get("step"), report[name]) for report in reports if name in report]


def test_a_tqdm_bar_gives_step_loss_and_time_left(shed, gate):
    source = """
        import sys, time, tqdm
        bar = tqdm.trange(1000, desc="training", mininterval=0)
        for step in bar:
            bar.set_postfix(loss=1 / (step + 1))
            for _ in tqdm.trange(3, desc="validating", leave=False):
                time.sleep(0.01)
            if step == 39:
                open(sys.argv[1]).read()
                break
    """
    job = shed.submit(*python(source, gate))
    shed.wait_for(job, lambda job: progress_of(job).get("step") == 39)
    for command in (["list"], ["status", job]):
        text = shed.cli(*command).stdout.decode()
        assert re.search(r"step 39/1000, loss 0.025, \d.* left", text), text
    gate.open()
    assert "time_left" not in progress_of(shed.wait(job))


@pytest.mark.release_only
def test_keras_bars_and_tensorflows_event_files_are_read(shed):
    source = """
        import keras, numpy
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x = numpy.random.default_rng(0).normal(size=(320, 4))
        board = keras.callbacks.TensorBoard("logs")
        fit = model.fit(x, x[:, 0], epochs=3, validation_data=(x, x[:, 0]), callbacks=[board])
        model.evaluate(x[:96], x[:96, 1])
        open("last", "w").write(str(fit.history["val_loss"][-1]))
    """
    progress = progress_of(run(shed, "--env=KERAS_BACKEND=tensorflow", *python(source)))
    counts = [progress[name] for name in ("epoch", "total_epochs", "step", "total_steps")]
    assert counts == [3, 3, 10, 10]
    metrics = {metric["name"]: metric["value"] for metric in progress["metrics"]}
    assert metrics["val_loss"] == pytest.approx(
        float((shed.workdir / "last").read_text()), abs=1e-4
    )
    assert progress["loss"] == metrics["loss"]


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("script", "edit", "steps"),
    [
        ("lightning_train.py", ("max_epochs=12", "max_epochs=1000"), 32_000),
        ("transformers_train.py", ("max_steps=60", "max_steps=9000, logging_steps=10"), 9000),
    ],
)
def test_stock_trainers_show_their_loss_and_time_left(shed, script, edit, steps):
    source = (SCRIPTS / script).read_text().replace("save_top_k=-1", "save_top_k=1")
    (shed.workdir / "train.py").write_text(source.replace(*edit))
    job = shed.submit("--env=HF_HUB_OFFLINE=1", "--env=OMP_NUM_THREADS=1", "python", "train.py")
    status = shed.wait_for(job, lambda job: {"loss", "time_left"} <= progress_of(job).keys())
    progress = progress_of(status)
    assert 0 < progress["step"] < progress["total_steps"] == steps
    assert 0 < progress["loss"] < 100
    assert re.search(rb"loss \d.* left", shed.cli("list").stdout)
    assert curve(shed, job, "loss")


def test_what_a_job_reports_itself_is_not_mixed_with_what_it_prints(shed):
    source = """
        import tqdm, trainshed
        for step in (bar := tqdm.trange(3)):
            bar.set_postfix(loss=99)
            trainshed.report(step=step, loss=step / 2)
    """
    job = run(shed, *python(source))
    assert curve(shed, job["id"], "loss") == [(0, 0), (1, 0.5), (2, 1)]
    assert progress_of(job)["loss"] == 1


def test_jobs_are_listed_by_state_name_and_metric(shed, script, gate):
    for name, loss in (("net-a", 0.5), ("net-b", 0.25), ("tree", 0.75)):
        run(shed, "--name", name, *shell(f"""echo '{{"loss": {loss}}}' >>$TRAINSHED_METRICS"""))
    run(shed, "--name=net-c", "false")
    shed.submit(*gate.command)

    def listed(*flags):
        return "".join(job["id"] for job in shed.json("list", *flags))

    assert listed("--state=failed") == "4"
    assert listed("--state", "queued,running", "--state", "FAILED") == "54"
    assert listed("--name=net-*", "--state=succeeded") == "21"
    assert listed("--name=cat *") == "5"
    assert (listed("--sort=loss"), listed("--sort", "-loss")) == ("21354", "31254")
    assert b"LOSS" in shed.cli("list", "--sort=loss").stdout
    assert b"'los'" in shed.cli("list", "--sort=los", check=False).stderr
    assert b"'done'" in shed.cli("list", "--state=done", check=False).stderr
    source = "import trainshed; print(*(j.id for j in trainshed.connect().jobs(name='net-[ab]')))"
    assert script(source) == "2 1\n"


def test_the_tail_of_a_log_is_what_tail_gives(shed, me):
    script = f"if {FIRST}; then seq 200000; {CRASH}; fi; echo next; echo; printf last"
    job = run(shed, *shell(script))["id"]
    whole = output(shed, job).splitlines(keepends=True)
    for count in (0, 1, 2, 3):
        assert output(me, job, "--tail", count) == "".join(whole[len(whole) - count :])
    # Trainshed's own lines about the crash count too.
    lines = output(me, job, "--tail", 150_000).splitlines(keepends=True)
    assert (lines == whole[-len(lines) :], 149_995 < len(lines) <= 150_000) == (True, True)
    assert output(me, job, "--tail", 10**9) == "".join(whole)
    me.refused("logs", "--tail=-1", job)


def test_a_tail_is_followed(shed, gate):
    job = shed.submit(*shell(f"seq 9; cat {gate}; echo later"))
    shed.wait_for_output(job, "9\n")
    follower = shed.spawn("logs", "-f", "--tail=1", job)
    assert follower.stdout.readline() == b"9\n"
    gate.open()
    assert follower.stdout.read() == b"later\n"


@pytest.mark.skipif(not shutil.which("git"), reason="Git is not installed")
@pytest.mark.parametrize("flags", [[], ["--upload"]])
def test_a_job_shows_the_commit_and_the_changes_that_it_ran_with(shed, me, flags):
    def git(*words):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *author, *words], cwd=shed.workdir, text=True)

    write(shed.workdir, {"train.py": "rate = 1\n"})
    git("init", "--initial-branch=trial")
    git("add", ".")
    git("commit", "--no-gpg-sign", "--message=Start")
    write(shed.workdir, {"train.py": "rate = 1 / 0\n", "new one.py": "", "earlier.pt": ""})
    job, diff = me.submit(*flags, "python", "train.py"), git("diff", "HEAD")
    assert causes(shed.wait(job)) == ["user_error"]
    commit = git("rev-parse", "HEAD")[:12]
    git("commit", "--no-gpg-sign", "--all", "--message=Later")
    expected = f"{commit} (trial), with changes to train.py, new one.py;"
    assert expected in shed.cli("status", job).stdout.decode()
    assert shed.cli("status", "--diff", job).stdout.decode() == diff
