"""The race's arithmetic, and that it runs. Its figures are for `./dev bench` to judge."""

import subprocess

import pytest

from benchmarks.race import table
from benchmarks.race.lap import time_within


def rows(**changes):
    ours = {"start": 0.016, "start_by_cli": 0.03, "syncs": 2, "sync_time": 0.005}
    ours |= {"drain": 60, "drain_by_cli": 40, "retry": 0.01, "worst_retry": 0.02} | changes
    spooler = {"start": 0.004, "start_by_cli": 0.004, "drain": 700, "drain_by_cli": 700}
    pueue = {"start": 0.2, "start_by_cli": 0.2, "drain": 6, "drain_by_cli": 6}
    found = table.rows({"trainshed": ours, "pueue": pueue, "task-spooler": spooler})
    return {row.subject: row for row in found}


def test_targets_follow_from_the_peers_figures():
    start, drain = "Submit to first instruction", "No-op jobs a second"
    assert rows()[start].target.endswith("= 17.0 ms")
    assert (rows()[start].met, rows(start=0.018)[start].met) == (True, False)
    assert (rows()[drain].met, rows(drain=59)[drain].met) == (True, False)


def test_ratios_are_held_against_their_limit_from_the_right_side():
    cli = "From the command line"
    assert (rows(start_by_cli=0.016)[cli].met, rows()[cli].met) == (True, False)
    assert rows()[cli].target == "4 x task-spooler (it was 7.50)"
    client = "The same by client.submit"
    assert [rows(client=rate, client_raw=100)[client].met for rate in (90, 89)] == [True, False]


def test_the_best_is_named_only_where_there_is_a_rival():
    assert rows()["No-op jobs a second"].beside["Best"] == "task-spooler"
    assert rows(start=0.001)["Submit to first instruction"].beside["Best"] == "Trainshed"
    assert rows()["Crash to restart"].beside == {"pueue": "none", "task-spooler": "none"}


def test_syncs_that_overlap_count_once_and_those_outside_not_at_all():
    calls = [(0, 2), (3, 6), (4, 5), (5, 7), (8, 9), (9, 11)]
    assert time_within(calls, (1, 10)) == (4, 5)


@pytest.mark.full
@pytest.mark.release_only
def test_every_part_runs_beside_the_small_peers(descendants):
    if subprocess.run([*table.ISOLATED, "true"], check=False).returncode != 0:
        pytest.skip("this machine does not let users make network namespaces")
    found = {row.subject: row for row in table.race(table.PARTS, ["ray"], share=0.02)}
    for subject in ("Submit to first instruction", "No-op jobs a second", "Log throughput"):
        assert list(found[subject].beside) == ["pueue", "task-spooler", "Best"]
    assert found["Submit to first instruction"].met is not None
    assert found["In processes"].beside == {"pueue": "1", "task-spooler": "1"}
