"""Saving in the background, and what survives when that goes wrong."""

import os
import random
import subprocess
import time

import fresh_python
import pytest

from private_mounts import UNSHARE, namespaces_work

BIG = "import numpy as np; big = np.arange(5_000_000)"
# It takes too long to pickle between cells on any machine, so a child does it.
SLOW_TO_PICKLE = """
import time
class Slow:
    def __reduce__(self):
        time.sleep(0.05)
        return list, ()
slow = Slow()
"""


def chunks(folder):
    return set(os.listdir(folder / "chunks"))


def test_nothing_saved_restores_nothing(tmp_path):
    fresh_python.run(tmp_path, "assert snapshots.restore().label is snapshots.saved is None")


def test_a_value_that_cannot_be_saved_costs_only_itself(tmp_path):
    fresh_python.run(
        tmp_path,
        """
        cell('''
        import threading
        shared = [1]; holder = [shared, open(__import__("os").devnull)]
        everything = [globals()]; numbers = (n for n in shared); lock = threading.Lock()
        class Fragile:
            def __reduce__(self): return int, ("x",)
        fragile = Fragile(); unwanted = []; alias = unwanted
        ''', 1)
        snapshots.wait()
        assert set(snapshots.saved.skipped) == {"numbers", "everything"}
        assert snapshots.saved.partial == {"holder": "it holds an open file"}
        """,
    )
    fresh_python.run(
        tmp_path,
        """
        loading = []
        restored = snapshots.restore({"unwanted": "it crashed"}, loading.append)
        assert restored.names == ["Fragile", "holder", "lock", "shared", "threading"], restored
        assert "ValueError" in restored.lost["fragile"] and "generator" in restored.lost["numbers"]
        assert restored.changed == {"holder": ["is without an open file"]}
        cell("assert holder[0] is shared and lock.acquire(blocking=False)")
        assert restored.lost["alias"] == "it crashed"
        assert ["shared", "holder"] in loading and loading[-1] == []
        """,
    )


def test_the_environment_path_and_folder_come_back(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/mine.py").write_text("import os; MODE = os.environ['MY_MODE']")
    change = f"os.chdir({str(tmp_path)!r}); sys.path.append('library'); os.environ['MY_MODE'] = 'a'"
    source = f"import os, sys; {change}; import mine"
    fresh_python.run(tmp_path / "s", f"cell({source!r}, 1); snapshots.wait()")
    fresh_python.run(tmp_path / "s", "snapshots.restore(); cell('assert mine.MODE == \"a\"')")


def test_one_write_stores_one_chunk_and_a_mapped_file_is_never_changed(tmp_path):
    fresh_python.run(tmp_path, f"cell({BIG!r}, 1); snapshots.wait()")
    before = chunks(tmp_path)
    change = "snapshots.restore(); cell('big[2_500_000] = -1', 2); snapshots.wait()"
    fresh_python.run(tmp_path, change)
    assert len(before) > 4
    assert len(chunks(tmp_path) - before) == len(before - chunks(tmp_path)) == 1
    fresh_python.run(
        tmp_path,
        """
        snapshots.restore()
        mapped = namespace["big"]
        cell("big = np.ones(5_000_000, int)", 3); snapshots.wait()
        cell("del big", 4); snapshots.wait()
        assert mapped[2_500_000] == -1 and mapped.sum() == sum(range(5_000_000)) - 2_500_001
        """,
    )
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 100_000


@pytest.mark.parametrize("extra", ["", SLOW_TO_PICKLE], ids=["arrays", "objects too"])
def test_a_save_holds_the_state_at_its_call_shared_memory_too(tmp_path, extra):
    setup = f"{BIG}; import mmap; shared = np.frombuffer(mmap.mmap(-1, 1 << 20), int){extra}"
    fresh_python.run(
        tmp_path,
        f"""
        import fcntl, os
        cell({setup!r})
        # No child can write until the next cell has changed everything.
        os.makedirs(sys.argv[1] + "/chunks")
        lock = os.open(sys.argv[1] + "/chunks", os.O_RDONLY); fcntl.flock(lock, fcntl.LOCK_EX)
        for number in range(1, 7):
            cell(f"big[-1] = shared[-1] = step = {{number}}", number)
        cell("big[-1] = shared[-1] = step = -1")
        os.close(lock)
        snapshots.wait()
        assert ended[-1] == (6, None) and len(ended) <= 2, ended
        assert not open(f"/proc/self/task/{{os.getpid()}}/children").read()
        """,
    )
    check = "assert big[-1] == shared[-1] == step == 6"
    fresh_python.run(tmp_path, f"assert snapshots.restore().label == 6; cell({check!r})")


@pytest.mark.parametrize(
    ("fate", "problem"), [("time.sleep(3600)", "hung"), ("os.kill(os.getpid(), 9)", "died")]
)
def test_a_child_that_hangs_or_dies_is_reported_and_saving_goes_on(tmp_path, fate, problem):
    setup = f"""
import os, time
parent = os.getpid()
class OnlyInTheParent:
    def __reduce__(self):
        if os.getpid() != parent:
            os.symlink(f"/proc/{{os.getpid()}}", {str(tmp_path / "child")!r})
            {fate}
        return list, ()
{SLOW_TO_PICKLE}
awkward = OnlyInTheParent()
"""
    script = f"""
        import os
        cell({setup!r}, 1)
        snapshots.wait()
        assert {problem!r} in snapshots.error
        assert not os.path.exists(os.readlink({str(tmp_path / "child")!r}))
        cell("", 2); snapshots.wait()
        assert snapshots.saved.label == 2 and snapshots.error is None
    """
    fresh_python.run(tmp_path / "snapshots", script, patience=3)


def test_a_kill_at_any_instant_leaves_a_whole_snapshot(tmp_path, descendants):
    saving = """
        import itertools
        snapshots.restore()
        cell("import numpy as np")
        for step in itertools.count(namespace.get("step", 0) + 1):
            size = 3_000_000 if step % 3 else 30_000
            cell(f"step = {step}; a = np.full({size}, step); b = np.full(20_000, -step)", step)
            if step % 2: snapshots.wait()
            if snapshots.saved: print(flush=True)
    """
    checking = """
        restored = snapshots.restore()
        assert restored.label == namespace["step"] and not restored.lost, restored
        cell("assert (a == step).all() and (b == -step).all()")
    """
    for delay in random.Random(0).choices(range(150), k=6):
        with subprocess.Popen(
            fresh_python.command(tmp_path, saving),
            env=os.environ | fresh_python.ENVIRONMENT,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as saver:
            assert saver.stdout.readline()
            time.sleep(delay / 1000)  # Chooses the instant.
            os.killpg(saver.pid, 9)
        fresh_python.run(tmp_path, checking)


def test_a_lost_chunk_costs_only_its_variable(tmp_path):
    fresh_python.run(tmp_path, f"cell({BIG + '; kept = 1'!r}, 1); snapshots.wait()")
    os.truncate(max((tmp_path / "chunks").iterdir(), key=os.path.getsize), 0)
    check = "r = snapshots.restore(); assert 'damaged' in r.lost['big'] and 'kept' in r.names"
    fresh_python.run(tmp_path, check)


def test_a_full_disk_is_reported_and_the_last_snapshot_stays(tmp_path):
    if not namespaces_work():
        pytest.skip("this machine does not let users make mount namespaces")
    mount = [*UNSHARE, "sh", "-ec", 'mount -t tmpfs -o size=12m none "$0"; exec "$@"', tmp_path]
    script = f"""
        import os
        cell("small = 1", 1); snapshots.wait()
        cell({BIG!r}, 2); snapshots.wait()
        assert "No space left" in snapshots.error and snapshots.saved.label == 1
        assert not os.listdir(sys.argv[1] + "/chunks")
        cell("del big", 3); snapshots.wait()
        assert snapshots.error is None and snapshots.saved.label == 3
    """
    fresh_python.run(tmp_path, script, under=mount)


def test_what_fails_to_load_stays_until_its_name_is_bound_again(tmp_path):
    gate = tmp_path / "mended"
    setup = f"""
import os
class Fragile:
    def __reduce__(self): return os.listdir, ({str(gate)!r},)
first, second = Fragile(), [Fragile()]
"""
    fresh_python.run(tmp_path / "s", f"cell({setup!r}, 1); snapshots.wait()")
    for lost in (["first", "second"], ["first"]):
        fresh_python.run(
            tmp_path / "s",
            f"""
            assert sorted(snapshots.restore().lost) == {lost}
            cell("second = 'anew'", 2); snapshots.wait()
            """,
        )
    fresh_python.run(
        tmp_path / "s",
        f"""
        import os
        snapshots.restore(); os.mkdir({str(gate)!r})
        assert snapshots.try_again().names == ["first"] and not snapshots.unloaded
        cell("assert (first, second) == ([], 'anew')")
        """,
    )


def test_a_thread_that_keeps_changing_a_dictionary_does_not_lose_it(tmp_path):
    setup = """
import itertools, threading, time
class Yielding:
    def __reduce__(self):
        time.sleep(0.001)
        return int, ()
busy = {"slow": Yielding(), "weights": [1]}
def fill():
    for n in itertools.count():
        busy[n] = n; time.sleep(0.0001)
busy["thread"] = threading.Thread(target=fill, daemon=True); busy["thread"].start()
"""
    fresh_python.run(tmp_path, f"cell({setup!r}, 1); snapshots.wait()")
    fresh_python.run(
        tmp_path,
        """
        assert snapshots.restore().changed == {"busy": ["is without a thread"]}
        cell("assert busy['weights'] == [1]")
        """,
    )


def test_large_variables_go_on_sharing_with_small_ones_and_each_other(tmp_path):
    setup = """
class Row:
    pass
rows = [{"id": n, "text": str(n) * 9} for n in range(60_000)]; rows[30_000]["row"] = Row()
later = rows[20_000:]; middle = rows[25_000]; apart = [1]
"""
    fresh_python.run(tmp_path, f"cell({setup!r}, 1); snapshots.wait()")
    fresh_python.run(
        tmp_path,
        """
        loading = []
        snapshots.restore(on_loading=loading.append)
        cell("assert middle is rows[25_000] is later[5000] and type(rows[30_000]['row']) is Row")
        assert ["apart"] in loading
        """,
    )


def test_shared_memory_that_the_sample_missed_is_saved_by_the_next_try(tmp_path):
    setup = """
import mmap, numpy as np
rows = [[n] for n in range(200_000)]; rows[100_000] = np.frombuffer(mmap.mmap(-1, 1 << 20), int)
"""
    fresh_python.run(
        tmp_path,
        f"""
        cell({setup!r}, 1); snapshots.wait()
        assert snapshots.saved is None and snapshots.saver.should_retry
        cell("rows[100_000][0] = 7", 2); cell("rows[100_000][0] = 8"); snapshots.wait()
        """,
    )
    fresh_python.run(tmp_path, "snapshots.restore(); cell('assert rows[100_000][0] == 7')")


def test_a_long_garbage_collection_hides_no_shared_memory(tmp_path):
    setup = f"""{SLOW_TO_PICKLE}
import mmap, numpy as np
rows = [Slow(), Slow(), np.frombuffer(mmap.mmap(-1, 1 << 20), int)]
"""
    fresh_python.run(
        tmp_path,
        f"""
        import gc, time
        cell({setup!r})
        # With a framework loaded, a full collection takes longer than this.
        def take_long(phase, info):
            if namespace["pickling"]:
                namespace["pickling"] = False
                end = time.thread_time() + 0.1
                while time.thread_time() < end: pass
        cell("pickling = False")
        cell("def reduce(self): globals()['pickling'] = True; time.sleep(0.05); return list, ()")
        cell("Slow.__reduce__ = reduce")
        gc.callbacks.append(take_long); gc.set_threshold(1)
        snapshots.save(1); snapshots.wait()
        assert ended == [(1, None)] and gc.isenabled(), ended
        """,
    )


def test_a_value_that_is_slow_to_read_hides_none_that_follow_it(tmp_path):
    setup = """
import time
class Tensor:
    __module__ = "cupy"  # A child must not touch that library's objects.
    def __reduce__(self):
        end = time.thread_time() + 0.1
        while time.thread_time() < end: pass
        return list, ()
import sys; sys.modules["cupy"] = type(sys)("cupy")
rows = [Tensor(), Tensor(), Tensor()]
"""
    fresh_python.run(
        tmp_path, f"cell({setup!r}, 1); snapshots.wait(); assert ended == [(1, None)], ended"
    )


def test_a_set_that_arrives_in_another_order_is_listed(tmp_path):
    # The table has stayed large, where a new set's is small.
    setup = """
kept, moved = {1, 2, 3}, {"held": set(range(100))}
for n in set(range(100)) - {7, 64}: moved["held"].remove(n)
assert list(moved["held"]) == [7, 64]
"""
    fresh_python.run(tmp_path, f"cell({setup!r}, 1); snapshots.wait()")
    fresh_python.run(
        tmp_path,
        """
        assert snapshots.restore().differences() == [
            "Changed: moved (it has a set whose items are now in another order)"
        ]
        """,
    )
