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
