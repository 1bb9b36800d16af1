"""A cell's job that fails changes nothing, and `%trainshed recover` brings what it had done."""

import pytest

import trainings
from harness import wait_until


def interrupting(notebook, *words):
    """Presses Stop each time that the cell prints one of the words."""

    def on_message(message):
        if message["content"].get("text", "").strip() in words:
            notebook.manager.interrupt_kernel()

    return {"on_message": on_message}


def test_after_an_exception_the_state_at_that_moment_is_kept(notebook):
    notebook.run("import numpy as np; weights = np.zeros(100_000); same = weights; rate = 1")
    failed = notebook.failing_job("for _ in range(10): weights += rate\nprint(wieghts)")
    assert "when it raised NameError. `%trainshed recover` brings it." in failed.error
    notebook.run("assert not weights.any(); rate = 2")
    assert "had changed same and weights" in notebook.run("%trainshed status").text()
    notebook.run("%trainshed recover")
    notebook.run("assert same is weights and (weights == 10).all() and rate == 2")
    assert "recover" not in notebook.failing_job("weights.nothing").error


def test_stop_is_an_exception_in_the_cell(notebook):
    notebook.run("import time; steps = [0]")
    loop = "steps[0] += 1; print('running'); time.sleep(600)"
    caught = notebook.job(
        f"try: {loop}\nexcept KeyboardInterrupt: print('early')",
        **interrupting(notebook, "running"),
    )
    assert caught.text() == "running\nearly\n"
    assert (
        "%trainshed recover"
        in notebook.failing_job(loop, **interrupting(notebook, "running")).error
    )
    notebook.run("assert steps == [1]\n%trainshed recover\nassert steps == [2]")

    stubborn = f"while True:\n    try: {loop}\n    except KeyboardInterrupt: pass"
    killed = notebook.failing_job(stubborn, **interrupting(notebook, "running"))
    assert killed.error.startswith("KeyboardInterrupt: job")


@pytest.mark.release_only
@pytest.mark.parametrize(
    "name", ["TORCH", *(pytest.param(n, marks=pytest.mark.full) for n in ("KERAS", "HUGGING_FACE"))]
)
def test_a_training_goes_on_after_a_crash(notebook, name):
    training = getattr(trainings, name)
    notebook.run(trainings.PACE + training.setup)
    assert training.moment in notebook.failing_job(training.train).error
    assert notebook.run(training.steps).value == "0"
    notebook.run("%trainshed recover")
    assert int(notebook.run(training.steps).value) > 0
    notebook.job(training.go_on)
    assert float(notebook.run(training.loss).value) < 0.01


def test_a_module_that_was_imported_before_the_extension_travels_too(notebook):
    (notebook.shed.workdir / "early.py").write_text("rate, token, rows = 1, '', (n for n in [1])")
    notebook.run("""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("early", "early.py")
        early = sys.modules["early"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(early); early.rate, early.token = 2, "a-password"; del spec
    """)
    outcome = notebook.job("early.rate, type(early.rows).__name__")
    assert (outcome.value, outcome.text("stderr")) == ("(2, 'generator')", "")
    outcome = notebook.job("next(early.rows)")
    assert outcome.value == "1"
    assert outcome.text("stderr") == "trainshed: early.rows cannot come back: it is a generator\n"
    sent = notebook.job(
        "import os; open(os.environ['TRAINSHED_INPUT_DIR'] + '/cell/index', 'rb').read()"
    )
    assert "a-password" not in sent.value


@pytest.mark.release_only
def test_the_next_cell_runs_in_a_spare_job_unless_something_has_changed(notebook):
    shed = notebook.shed
    module = shed.workdir / "mine.py"
    module.write_text("n = 1")
    notebook.run("import os, torch")
    where = "torch.ones(1); int(os.getenv('TRAINSHED_JOB_ID'))"

    def spare():
        job = shed.json("list")[0]
        assert job["state"] == "running"
        return job["id"]

    notebook.job(where)
    for change, used in (
        (lambda: None, True),
        (lambda: module.write_text("n = 22"), False),
        (lambda: notebook.run("os.environ['MODE'] = 'fast'"), False),
        (lambda: None, True),
    ):
        waiting = spare()
        change()
        assert (notebook.job(where).value == waiting) == used
        assert used or waiting not in [job["id"] for job in shed.json("list")]

    waiting = spare()
    retried = notebook.job("torch.ones(1)\nif os.getenv('TRAINSHED_ATTEMPT') == '1': os.abort()\n7")
    assert (retried.value, len(shed.status(waiting)["attempts"])) == ("7", 2)

    waiting = spare()
    crowding = shed.submit(
        "--memory", f"{shed.json('devices')[0]['offered_bytes'] - (64 << 20)}B", "true"
    )
    wait_until(lambda: shed.status(waiting)["state"] == "succeeded")
    shed.cli("cancel", crowding, check=False)
    assert notebook.job(where).value != waiting
