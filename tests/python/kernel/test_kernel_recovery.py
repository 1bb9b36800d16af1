"""What happens when the real kernel dies."""

import os
import re
import time

import pytest

from harness import kill, wait_until
from kernel_driver import SEGFAULT


def test_a_crash_ends_the_cell_with_its_diagnosis_and_loses_nothing_else(open_notebook):
    notebook = open_notebook()
    proxy = notebook.pid
    notebook.ok("""
        import ctypes, inspect, json as js, os
        def crash():
            os.write(2, b"said in native code\\n")
            ctypes.string_at(0)
    """)
    notebook.ok("numbers = [1, 2]; same = numbers")
    assert "ZeroDivisionError" in notebook.run("before_the_error = 7; 1 / 0").error

    fatal = notebook.start("numbers.append(3); open('runs', 'a').write('x'); print('bye'); crash()")
    behind = [notebook.start("never = 1"), notebook.start("never = 2")]
    notebook.finish(fatal)
    assert re.search(r"KernelDied: .*SIGSEGV.*Cell In\[1\], line 4.*native_crash", fatal.error)
    assert fatal.stdout == "bye\n"
    assert fatal.stderr == "said in native code\n"
    assert fatal.reply["execution_count"] == 4
    assert [notebook.finish(cell).reply["status"] for cell in behind] == ["aborted", "aborted"]

    after = notebook.run("js.dumps([numbers, same is numbers, before_the_error, 'never' in dir()])")
    assert after.value == "'[[1, 2], true, 7, false]'"
    assert after.reply["execution_count"] == 5
    assert after.stderr == ""
    assert re.search(r"Restored .*numbers.* after In\[3\]", fatal.recovery)
    assert notebook.run("In[2]").value == "'numbers = [1, 2]; same = numbers'"
    assert "string_at" in notebook.run("inspect.getsource(crash)").value
    # A function from an earlier life is still known by its cell.
    assert "Cell In[1], line 4" in notebook.run("crash()").error
    assert (notebook.shed.workdir / "runs").read_text() == "x"
    assert notebook.pid == proxy
    assert len({message["header"]["session"] for message in notebook.published}) == 1


def test_what_could_not_come_back_is_listed(open_notebook):
    notebook = open_notebook()
    notebook.ok("""
        import os, sys
        os.mkdir("lib"); open("lib/helper.py", "w").write("answer = 42")
        sys.path.append(os.path.abspath("lib")); os.chdir("lib"); os.environ["FLAVOUR"] = "lime"
        import helper
        %load_ext autoreload
        lines = (line for line in "abc")
        log = open("log", "w")
    """)
    assert "exited by itself" in notebook.run("os._exit(0)").error
    after = notebook.run("helper.answer, os.path.basename(os.getcwd()), os.environ['FLAVOUR']")
    assert after.value == "(42, 'lib', 'lime')"
    assert re.search(r"Not restored: lines \(.*generator", after.stderr)
    assert re.search(r"Not restored: log \(.*file", after.stderr)
    assert "after In[1]" in after.stderr
    assert notebook.ok("%autoreload 0").stderr == ""


def test_a_death_between_cells_is_told_to_the_next(open_notebook):
    notebook = open_notebook()
    kernel = int(notebook.run("import os; kept = 5; os.getpid()").value)
    notebook.ok("pass")
    kill(kernel)
    notebook.shed.wait_for(notebook.job_id, lambda job: len(job["attempts"]) == 2)
    after = notebook.run("kept")
    assert after.value == "5"
    assert re.search(r"The kernel died.*SIGKILL.*\n.*Restored kept", after.stderr)


def test_a_large_array_that_is_still_being_saved_survives_a_crash(open_notebook):
    notebook = open_notebook()
    notebook.ok("import numpy; data = numpy.zeros(40_000_000); view = data[5:]")
    notebook.start("view[0] = 3")
    assert "SIGSEGV" in notebook.run(f"data[:] = 9; {SEGFAULT}").error
    after = notebook.run("view[1] = 4; float(data.sum())")
    assert after.value == "7.0"
    assert "after In[2]" in after.recovery


def test_a_restore_that_prints_does_not_repeat_later_output(open_notebook):
    notebook = open_notebook()
    notebook.ok("""
        class Talker:
            def __reduce__(self):
                return print, ("being restored",)
        talker = Talker()
    """)
    notebook.run(SEGFAULT)
    assert notebook.ok("print('once')").stdout == "once\n"
    assert notebook.run(SEGFAULT).stdout == ""


def test_a_variable_whose_restore_is_fatal_is_left_out(open_notebook):
    notebook = open_notebook()
    notebook.ok("""
        import os
        class Bomb:
            def __reduce__(self):
                return os.abort, ()
        bomb, kept = Bomb(), 5
    """)
    notebook.run(SEGFAULT)
    after = notebook.run("kept, 'bomb' in dir()")
    assert after.value == "(5, False)"
    assert re.search(r"Restoring bomb killed the kernel.*SIGABRT", after.stderr)
    assert "Not restored: bomb" in after.stderr


def test_a_restore_that_is_always_fatal_is_given_up(open_notebook):
    notebook = open_notebook()
    (notebook.shed.workdir / "fragile.py").write_text(
        "import os\nif os.path.exists('armed'): os.abort()\ndef load_ipython_extension(_): pass"
    )
    notebook.ok("%load_ext fragile\nkept = 5")
    (notebook.shed.workdir / "armed").touch()
    notebook.run(SEGFAULT)
    after = notebook.run("'kept' in dir()")
    assert after.value == "False"
    assert "starts empty.\ntrainshed: Not restored: kept" in after.stderr
    assert "Restored kept." in notebook.ok("%trainshed recover").stdout
    assert notebook.run("kept").value == "5"


def test_only_a_silent_running_cell_is_a_hang(open_notebook):
    notebook = open_notebook("--hang-timeout", "3s")
    notebook.ok("import time; kept = 5")
    # Nothing is meant to happen, so there is no event to wait for.
    time.sleep(4.5)
    asking = notebook.start("input()")
    notebook.client.get_stdin_msg(timeout=60)
    time.sleep(4.5)
    notebook.client.input("late")
    assert notebook.finish(asking).value == "'late'"
    notebook.ok("for _ in range(20): print('.'); time.sleep(0.25)")

    hung = notebook.run("kept = 6\nwhile True: pass")
    assert re.search(r"hung.*Cell In\[4\], line 2.*\[hang\]", hung.error)
    assert notebook.run("kept").value == "5"


@pytest.mark.release_only
def test_running_out_of_memory_is_survived(open_notebook):
    notebook = open_notebook("--memory", "400M")
    notebook.ok("kept = 5")
    greedy = notebook.run("hoard = [b'x' * (50 << 20) for _ in range(30)]")
    assert re.search(r"400 MiB.*\[host_oom\]", greedy.error)
    assert notebook.run("kept").value == "5"


@pytest.mark.release_only
def test_a_hungry_cell_waits_for_the_save_before_it(open_notebook):
    notebook = open_notebook("--memory", "1G")
    notebook.start("import numpy; data = numpy.random.default_rng(0).random(80_000_000)")
    # Unchecked, this would copy all 610 MiB from under the process that is saving them.
    notebook.start("data += 1; total = data.sum()")
    assert "[host_oom]" in notebook.run("more = numpy.ones(200_000_000)").error
    after = notebook.run("bool(data.sum() == total)")
    assert after.value == "True"
    assert "after In[2]" in after.recovery


def test_the_notebooks_own_checkpoints_are_apart_from_its_saved_variables(open_notebook):
    notebook = open_notebook()
    notebook.ok("import os, shutil, trainshed; kept = 5")
    folder = "os.environ['TRAINSHED_CHECKPOINT_DIR']"
    assert notebook.run(f"os.listdir({folder})").value == "[]"
    notebook.run(f"shutil.rmtree({folder}); trainshed.checkpoint.save({{'step': 3}}); {SEGFAULT}")
    assert notebook.run("kept, trainshed.checkpoint.load()").value == "(5, {'step': 3})"


def test_output_arrives_once_and_in_order_across_the_servers_death(open_notebook, gate):
    notebook = open_notebook()
    shed = notebook.shed
    cell = notebook.start("""
        import os, time
        count = 0
        while not os.path.exists("enough"):
            print(count, flush=True); count += 1; time.sleep(0.002)
    """)
    for _ in range(3):
        # Output may still be on its way from the last server, before the next one is up.
        wait_until(lambda: shed.cli("server", "status", check=False).returncode == 0)
        seen = len(cell.messages)
        notebook.wait_until(lambda seen=seen: len(cell.messages) > seen + 200)
        shed.kill_server()
    (shed.workdir / "enough").touch()
    notebook.finish(cell)
    assert cell.stdout.split() == [str(n) for n in range(int(notebook.run("count").value))]

    # Far more than the link holds, and then a crash, all while no server runs.
    cell = notebook.start(f"""
        import threading
        open({str(gate)!r}).read()
        threading.Timer(1, lambda: open("flooding", "w").close()).start()
        for n in range(3000): print(n, "x" * 10_000, flush=True)
        time.sleep(1.5); print("the end"); {SEGFAULT}
    """)
    gate.wait_for_job()
    shed.cli("server", "stop")
    gate.open()
    notebook.wait_until(lambda: "the server was stopped" in cell.stderr)
    wait_until((shed.workdir / "flooding").exists)
    shed.start()
    assert "SIGSEGV" in notebook.finish(cell).error
    assert [line.split()[0] for line in cell.stdout.splitlines()] == [*map(str, range(3000)), "the"]


def test_what_is_not_being_saved_is_told_once_and_never_to_a_hidden_request(open_notebook):
    notebook = open_notebook()
    code = "rows = (n for n in [1]); run = {'weights': [1], 'log': open('log', 'w')}"
    assert notebook.run(code, store_history=False).stderr == ""
    assert notebook.run("pass", store_history=False).stderr == ""
    told = notebook.ok("pass").stderr
    assert "Not being saved: rows (it is a generator)" in told
    assert "Saved only in part: run (it holds an open file)" in told
    assert notebook.ok("pass").stderr == ""
    status = notebook.ok("%trainshed status").stdout
    assert re.search(r"job 1\..* after In\[2\]\.\n.*rows.*\n.*run", status)

    notebook.run(SEGFAULT)
    hidden = notebook.run("pass", store_history=False)
    assert (hidden.stderr, hidden.recovery) == ("", "")
    after = notebook.run("run['weights']")
    assert after.value == "[1]"
    assert "Changed: run (it is without an open file)" in after.stderr
    assert "stayed in another process" in notebook.run("run['log'].write('x')").error
    assert "takes one of these" in notebook.run("%trainshed stats").stderr
    assert "nothing to recover" in notebook.run("%trainshed recover").stderr


def test_ipythons_own_state_comes_back(open_notebook):
    notebook = open_notebook()
    source = notebook.shed.workdir / "lib.py"
    source.write_text("def f(): return 1")
    notebook.ok("""
        %load_ext autoreload
        %autoreload 2
        %precision 2
        import lib, random, numpy as np
        from IPython.core.magic import Magics, line_magic, magics_class, register_cell_magic
        @register_cell_magic
        def shout(line, cell): return cell.upper()
        @magics_class
        class Counting(Magics):
            count = 0
            @line_magic
            def tally(self, line):
                self.count += 1
                return self.count
        get_ipython().register_magics(Counting)
        random.seed(0); np.seterr(all="raise"); words = {str(n) for n in range(4)}
    """)
    before = notebook.run("%tally\nhash('text')").value
    dead = notebook.run(SEGFAULT)
    notebook.wait_until(lambda: dead.recovery)
    assert "Not restored" not in dead.recovery
    notebook.ask(notebook.client.kernel_info())
    source.write_text("def f(): return 22")
    os.utime(source, (time.time() + 5,) * 2)
    assert notebook.run("lib.f(), np.geterr()['over']").value == "(22, 'raise')"
    assert notebook.run("random.random()").value == "0.84"
    assert notebook.run("%tally").value == "2"
    assert notebook.run("%%shout\nhi").value == "'HI\\n'"
    assert notebook.run("hash('text')").value == before


def test_what_a_librarys_setter_did_comes_back_or_is_listed(open_notebook):
    notebook = open_notebook()
    packages = notebook.shed.workdir / "site-packages"
    packages.mkdir()
    (packages / "vendor.py").write_text(
        "import types\n_level, _table, _deep = 0, {}, types.SimpleNamespace(on=False)\n"
        "def set_level(level):\n    global _level\n    _level = level\n"
        "def register(name, f): _table[name] = f\n"
        "def enable_depth(): _deep.on = True\n"
    )
    (notebook.shed.workdir / "mine.py").write_text("def f(): return 1")
    notebook.ok(f"""
        import sys; sys.path.append({str(packages)!r})
        import mine, vendor
        vendor.set_level(3); vendor.register("twice", lambda n: 2 * n); vendor.enable_depth()
    """)
    (notebook.shed.workdir / "mine.py").write_text("def f(): return 22")
    notebook.run(SEGFAULT)
    after = notebook.run("vendor._level, vendor._table['twice'](4)")
    assert after.value == "(3, 8)"
    assert "Not restored: what vendor.enable_depth() did" in after.stderr
    assert "Changed: the module mine (it has been edited" in after.stderr


def test_what_a_module_drew_at_its_import_comes_back_or_is_listed(open_notebook):
    notebook = open_notebook()
    (notebook.shed.workdir / "config.py").write_text(
        "import os, pathlib, uuid\n"
        "RUN = uuid.uuid4().hex\nFOLDER = pathlib.Path('runs', RUN)\nSAME = {'a': [1]}\n"
        "RATE, EPOCHS = (float(os.environ.get(name, 1)) for name in ('RATE', 'EPOCHS'))\n"
        "TAG = uuid.uuid4().hex\ndef label(tag=TAG): return tag\n"
    )
    notebook.ok("import config, os; os.environ.update(RATE='2', EPOCHS='5'); config.EPOCHS = 5.0")
    values = "config.RUN, config.FOLDER, config.RATE, config.EPOCHS"
    before = notebook.run(values).value
    for _ in range(2):
        notebook.run(SEGFAULT)
        after = notebook.run(values)
        assert after.value == before
        assert re.findall("Changed: (.*) [(]", after.stderr) == ["config.TAG"]
        assert notebook.run("config.label() == config.TAG").value == "True"


def test_what_magics_and_the_shell_were_made_to_do_comes_back_or_is_listed(open_notebook):
    notebook = open_notebook()
    (notebook.shed.workdir / "first.py").write_text("import colorsys; colorsys.ONE_SIXTH = 6")
    notebook.ok("from __future__ import annotations")
    notebook.ok("""
        %run first.py
        %time colorsys.ONE_THIRD = 3
        import signal, sys, matplotlib.style
        sys.path.remove(""); matplotlib.style.use("ggplot")
        shell = get_ipython(); shell.ast_node_interactivity = "last_expr_or_assign"
        shell.events.register("post_execute", lambda: None)
        signal.signal(signal.SIGUSR1, print)
    """)
    notebook.run(SEGFAULT)
    after = notebook.run("""
        def f(x: Unknown): pass
        found = colorsys.ONE_THIRD, colorsys.ONE_SIXTH, "" in sys.path
    """)
    assert after.value == "(3, 6, False)"
    assert re.findall("Not restored: what (.*) did", after.stderr) == [
        "IPython.get_ipython().events.register()",
        "signal.signal()",
    ]


@pytest.mark.release_only
def test_a_save_is_never_what_runs_out_of_memory(open_notebook):
    notebook = open_notebook("--memory", "400M")
    rows = "[{{'id': n, 'text': f'row {{n}}', 'tokens': [n, n + 1]}} for n in range({})]"
    notebook.ok(f"kept = 5; rows = {rows.format(300_000)}")
    assert "Not being saved" not in notebook.ok("%trainshed status").stdout
    notebook.ok(f"rows += {rows.format(350_000)}")
    assert "rows (too little memory is left" in notebook.ok("%trainshed status").stdout
    assert notebook.run("len(rows)").value == "650000"
    assert len(notebook.shed.status(notebook.job_id)["attempts"]) == 1
    notebook.ok("del rows[1000:]")
    notebook.run(SEGFAULT)
    assert notebook.run("kept, len(rows)").value == "(5, 1000)"


@pytest.mark.release_only
def test_nor_when_the_budget_may_grow_but_the_host_has_no_more(shed, open_notebook):
    shed.start("--host-memory", "500M")
    notebook = open_notebook()
    notebook.ok("rows = [{'id': n, 'text': f'row {n}', 'tokens': [n]} for n in range(800_000)]")
    # The snapshot after the cell. One from the middle of it, in a folder below, has no rows.
    wait_until(lambda: list(shed.home.glob("jobs/*/**/snapshots/snapshot-*[0-9]")))
    assert notebook.run("len(rows)").value == "800000"
    # With the fork's copies it came up against all that the host has.
    assert shed.status(notebook.job_id)["attempts"][0]["peak_host_bytes"] > 490 << 20
    assert len(shed.status(notebook.job_id)["attempts"]) == 1
