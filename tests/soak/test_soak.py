"""Mixed jobs run while everything around them is broken. See docs/soak.md."""

import collections
import os

import pytest

from private_mounts import namespaces_work
from soak_checker import check, read_history
from soak_plan import FAULTS, make_plan
from soak_rig import Rig
from soak_run import Soak

SEED = int(os.environ.get("SOAK_SEED", "1"))


@pytest.mark.parametrize(
    "jobs", [52, pytest.param(1000, marks=[pytest.mark.full, pytest.mark.timeout(3600)])]
)
def test_the_promises_hold_through_faults(tmp_path, descendants, gpus, jobs):
    if not namespaces_work():
        pytest.skip("this machine does not let users make mount namespaces")
    rig = Rig(tmp_path, gpus)
    print(f"SOAK_SEED={SEED}; the history is in {rig.history.path}")
    try:
        Soak(rig).run(make_plan(SEED, jobs))
    except BaseException:
        print(f"--- server.log\n{rig.server_log()}")
        raise
    finally:
        rig.close()
    # Leaks are reported on exit.
    descendants.end_by_themselves()
    assert not rig.sanitizer_reports(), "\n".join(rig.sanitizer_reports())

    history = read_history(rig.history.path)
    breaches = [f"promise {number}: {text}" for number, text in check(history)]
    assert not breaches, "\n".join([f"with SOAK_SEED={SEED}:", *breaches])

    finals = [note for note in history if note["event"] == "final"]
    states = collections.Counter(job["state"] for job in finals)
    causes = collections.Counter(one["cause"] for job in finals for one in job["attempts"])
    faults = collections.Counter(note["event"] for note in history if note["event"] in FAULTS)
    print(f"jobs: {dict(states)}\nattempts: {dict(causes)}\nfaults: {dict(faults)}")
    # A server that failed every job, with good reasons, would have kept its promises too.
    assert states["succeeded"] + causes["disk_full"] >= jobs // 3
    assert {"settings", "wrote"} <= {note["event"] for note in history}
    assert any("resumes" in note for note in history)
    assert faults.keys() == set(FAULTS)
    assert any(job["parked"] and len(job["attempts"]) == 1 for job in finals)
    assert jobs < 100 or any(
        one["cause"] == "preempted" and "did not answer" in one["summary"]
        for job in finals
        for one in job["attempts"]
    )
