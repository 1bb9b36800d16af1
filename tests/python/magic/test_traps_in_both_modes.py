import pytest
from traps import FRAMEWORKS, PLAIN

from tests.python.state import fresh_python

every_trap = pytest.mark.parametrize(
    "trap",
    [pytest.param(trap, id=name) for name, trap in PLAIN.items()]
    + [pytest.param(t, id=name, marks=pytest.mark.release_only) for name, t in FRAMEWORKS.items()],
)


@every_trap
def test_through_a_snapshot(trap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving = f"""
        cell({trap.before!r}, "before")
        snapshots.wait()
        cell({trap.change!r}, "change")
        snapshots.wait()
        assert ended == [("before", None), ("change", None)], ended
    """
    restoring = f"""
        restored = snapshots.restore()
        assert (restored.label, restored.lost) == ("change", {{}}), restored
        cell({trap.check!r})
    """
    fresh_python.run(tmp_path / "snapshots", saving)
    fresh_python.run(tmp_path / "snapshots", restoring)


@every_trap
def test_through_the_magic(trap, notebook):
    notebook.run(trap.before)
    assert "trainshed:" not in notebook.job(trap.change).text("stderr")
    notebook.run(trap.check)


@pytest.mark.release_only
def test_a_data_set_that_will_differ_or_cannot_be_made_again_is_listed(tmp_path):
    setup = f"""
import tensorflow as tf
numbers = tf.data.Dataset.range(9)
fresh, seeded = numbers.shuffle(9), numbers.shuffle(9, seed=1).batch(2)
split = numbers.shuffle(9, None, False).take(3)
writes = numbers.snapshot({str(tmp_path / "w")!r}).take(1)
"""
    fresh_python.run(tmp_path / "s", f"cell({setup!r}, 1); snapshots.wait()")
    said = fresh_python.run(tmp_path / "s", "print(*snapshots.restore().differences(), sep='|')")
    assert said.strip().split("|") == [
        "Not restored: writes (it is a tf.data set with a step that cannot be made again "
        "(_SnapshotDataset))",
        "Changed: seeded (it starts its shuffled orders again from the first)",
        "Changed: split (it is shuffled into another order, as it has no seed)",
    ]


def test_a_job_says_where_its_import_of_a_module_made_another_value(notebook):
    source = "import os\nPROCESS, SAME, WORDS, F = os.getpid(), [1], {'a', 'b', 'c'}, [lambda: 1]"
    (notebook.shed.workdir / "config.py").write_text(source)
    notebook.run("import config, os")
    cell = notebook.job("config.PROCESS == os.getpid()")
    assert cell.value == "True"
    assert [line for line in cell.text("stderr").splitlines() if "Changed" in line] == [
        "trainshed: in the job: Changed: config.PROCESS "
        "(it has another value, as its module has been imported again)"
    ]
    assert notebook.run("config.PROCESS == os.getpid()").value == "True"
