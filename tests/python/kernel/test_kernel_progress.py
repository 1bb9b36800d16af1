"""A long cell that dies is undone, and `%trainshed recover` brings what it had done."""

import re

import pytest

import trainings
from kernel_driver import SEGFAULT


@pytest.mark.release_only
@pytest.mark.parametrize("name", ["TORCH", "KERAS", "HUGGING_FACE"])
def test_a_training_goes_on_from_its_last_epochs(open_notebook, name):
    training = getattr(trainings, name)
    notebook = open_notebook("--env", "HF_HUB_OFFLINE=1")
    notebook.ok(trainings.PACE + training.setup)
    untrained = float(notebook.run(training.loss).value)
    assert "native_crash" in notebook.run(training.train).error

    undone = notebook.run(training.steps)
    assert undone.value == "0"
    assert re.search(f"model.* is kept, saved .* ago, .*{training.moment}", undone.stderr)
    assert "Not restored" not in notebook.ok("%trainshed recover").stdout
    assert int(notebook.run(training.steps).value) > 0
    assert float(notebook.run(training.loss).value) < untrained
    notebook.ok(training.go_on)
    assert float(notebook.run(training.loss).value) < 0.01


@pytest.mark.parametrize(
    "loop",
    [
        "for n in range(2000): turn()",
        "%%time\nwhile True:\n    for _ in range(3): a[0] += 1; time.sleep(0.01)\n"
        "    b[0] += 3; pace()",
        "def run():\n    try: 1 / 0\n    except Exception: pass\n"
        "    for n in range(2000): turn()\nrun()",
    ],
    ids=["one line", "nested, under a magic", "in a function"],
)
def test_progress_is_from_between_two_turns_of_the_outer_loop(open_notebook, loop):
    notebook = open_notebook()
    notebook.ok(trainings.PACE + "a, b = [0], [0]\ndef turn(): a[0] += 1; pace(); b[0] += 1")
    notebook.run(loop)
    notebook.ok("assert a == b == [0]")
    notebook.ok("%trainshed recover")
    notebook.ok("assert a == b > [0]")


def test_progress_outlives_later_cells_and_crashes_and_replaces_only_what_it_changed(open_notebook):
    notebook = open_notebook()
    notebook.ok(trainings.PACE + "count = [0]\ndef mended(): return False")
    notebook.run("while True: count[0] += 1; pace()")
    notebook.ok("def mended(): return True")
    notebook.ok("for _ in range(30): time.sleep(0.05)")
    notebook.run(SEGFAULT)
    assert "In[2] had changed count" in notebook.ok("%trainshed status").stdout
    assert "some of In[2]" in notebook.run("%trainshed recover 4").stderr
    assert "Recovered count from In[2]" in notebook.ok("%trainshed recover 2").stdout
    notebook.ok("assert count > [0] and mended()")
    assert "had changed" not in notebook.ok("%trainshed status").stdout
    assert notebook.run("saves()").value == "[]"


def test_saving_a_loops_progress_does_not_hide_its_hang(open_notebook):
    notebook = open_notebook("--hang-timeout", "4s")
    assert "[hang]" in notebook.run("n = 0\nwhile True: n += 1").error
    notebook.ok("%trainshed recover")
    notebook.ok("assert n > 0")
