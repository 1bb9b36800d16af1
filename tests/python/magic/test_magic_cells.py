"""What a cell shows, and what happens when it cannot run or fails."""

import base64
import sys
import venv


def jobs(notebook):
    return notebook.shed.json("list")


def views(outcome):
    pictures = (each["data"] for each in outcome.of("display_data", "update_display_data"))
    return [data["text/plain"] for data in pictures if "text/html" in data]


def test_output_keeps_its_order_and_the_last_value_is_real(notebook):
    outcome = notebook.job("""
        import sys, matplotlib.pyplot as plt
        from IPython.display import Markdown
        print("one é"); print("aside", file=sys.stderr)
        plt.plot([1, 2]); plt.show()
        print("two")
        handle = display(Markdown("*a*"), display_id=True); handle.update(Markdown("*b*"))
        plt.hist([1, 2])
        {"answer": 42}
    """)
    shown = [
        content.get("text", "").strip()
        or max(content["data"], key=lambda kind: "plain" not in kind)
        for content in outcome.of("stream", "display_data", "execute_result")
        if content.get("name") != "stderr" and "text/html" not in content.get("data", {})
    ]
    assert shown == ["one é", "image/png", "two", "text/markdown", "image/png", "text/plain"]
    plot = next(each for each in outcome.of("display_data") if "image/png" in each["data"])
    assert base64.b64decode(plot["data"]["image/png"]).startswith(b"\x89PNG")
    updates = [each["data"].get("text/markdown") for each in outcome.of("update_display_data")]
    assert "*b*" in updates
    assert "aside\n" in outcome.text("stderr")
    assert notebook.run("_['answer']").value == "42"
    assert notebook.job("1 + 1;  # Quiet.").value is None


def test_prints_arrive_while_the_cell_runs(notebook, gate):
    def open_on_print(message):
        if "waiting" in message["content"].get("text", ""):
            gate.open()

    source = f"print('waiting')\nopen({str(gate)!r}).read()\nprint('through')"
    assert notebook.job(source, on_message=open_on_print).text() == "waiting\nthrough\n"


def test_ipython_syntax_and_names_in_strings(notebook):
    notebook.run("word = 'hello'; n = 20; secret = 7")
    outcome = notebook.job("""
        import asyncio
        said = !echo $word
        %time doubled = n * 2
        await asyncio.sleep(0)
        found = eval("secret")
    """)
    assert "Wall time" in outcome.text()
    assert notebook.run("said[0], doubled, found").value == "('hello', 40, 7)"
    assert notebook.job("globals()['sec' + 'ret']").value == "7"


def test_an_exception_shows_the_cells_lines_and_changes_nothing(notebook):
    notebook.run("""
        import numpy as np
        data = np.zeros(100_000); kept = 1
        def divide(a):
            return a / 0
    """)
    outcome = notebook.failing_job("data[0] = 1; del kept; new = 2\n\ndivide(1)")
    assert "line 4, in <module>\n    divide(1)" in outcome.error
    assert "return a / 0" in outcome.error
    assert "JobFailed: job" in outcome.error
    assert "ZeroDivisionError" in outcome.of("error")[0]["evalue"]
    assert ".py" not in outcome.error.replace("ipykernel", "").split("in <module>")[0]
    assert outcome.text("stderr") == ""
    notebook.run("assert not data.any() and kept == 1 and 'new' not in globals()")


def test_a_crash_is_retried_and_then_named_with_its_line(notebook):
    outcome = notebook.failing_job("import ctypes\nctypes.string_at(0)")
    assert "native_crash" in outcome.error
    assert "ctypes.string_at(0)" in outcome.error or "]:3" in outcome.error
    assert outcome.text("stderr").count("trainshed: native_crash") == 1


def test_a_cell_that_exits_early_is_an_error(notebook):
    assert "exited before the cell's end" in notebook.failing_job("import os; os._exit(0)").error


def test_an_interrupt_cancels_the_job(notebook, gate):
    def interrupt_on_print(message):
        if "started" in message["content"].get("text", ""):
            notebook.manager.interrupt_kernel()

    source = f"x = 1\nprint('started')\nopen({str(gate)!r}).read()"
    outcome = notebook.failing_job(source, on_message=interrupt_on_print)
    assert outcome.error.startswith("KeyboardInterrupt: job")
    assert jobs(notebook)[0]["state"] == "cancelled"
    notebook.run("assert 'x' not in globals()")


def test_the_live_view_says_why_the_cell_waits(notebook, gate):
    first = notebook.shed.submit(*gate.command)

    def open_on_view(message):
        if message["msg_type"] == "display_data":
            gate.open()

    pictures = views(notebook.job("x = 1", f"--after {first}", on_message=open_on_view))
    assert f"job {first}" in pictures[0]
    assert "succeeded" in pictures[-1].lower()


def test_metrics_bring_up_the_live_view(notebook):
    assert "loss" in views(notebook.job("import trainshed; trainshed.report(step=1, loss=0.5)"))[-1]


def test_what_cannot_be_run_is_named_before_any_job_queues(notebook):
    notebook.run("""
        import threading
        log = open("log.txt", "w"); config = {"lock": threading.Lock()}; numbers = (n for n in [1])
        def note(): log.write("x")
    """)
    before = len(jobs(notebook))
    error = notebook.failing_job("note(); print(config, next(numbers))").error
    assert "`log` cannot travel: it is an open file" in error
    assert "`config`" not in error
    assert "`numbers` cannot travel: it is a generator" in error
    assert "--memory" in notebook.failing_job("1", "--memory 4").error
    assert "--colour" in notebook.failing_job("1", "--colour red").error
    assert "SyntaxError" in notebook.failing_job("x = = 1").error
    assert len(jobs(notebook)) == before


def test_what_cannot_come_back_is_named_and_the_rest_does(notebook):
    notebook.run("stream = (n for n in [1])")
    outcome = notebook.job("""
        stream = (n for n in [2, 3]); first = next(stream)
        record = {"score": 9, "log": open("log.txt", "w")}
        stream
    """)
    assert "`stream` cannot come back, and is not defined" in outcome.text("stderr")
    assert "`record` came back without an open file" in outcome.text("stderr")
    assert "generator object" in outcome.value
    notebook.run("assert 'stream' not in globals() and (first, record['score']) == (2, 9)")
    assert "stayed in another process" in notebook.attempt("record['log'].write('x')").error


def test_holders_that_cannot_travel_stay_right_or_are_named(notebook):
    notebook.run("""
        model = [1]; log = open("log.txt", "w"); run = {"model": model, "log": log}
        def forever(held):
            while True: yield held
        batches = forever(model)
    """)
    warnings = notebook.job("model.append(2)").text("stderr")
    notebook.run("assert run['model'] is model == [1, 2] and run['log'] is log and not log.closed")
    assert warnings.startswith("trainshed: `batches` still refers to `model` as it was before")
    assert warnings.count("\n") == 1


def test_only_what_is_read_goes_and_only_what_changed_returns(notebook):
    notebook.run("""
        import numpy as np
        unread, read = np.random.rand(2, 500_000).copy(), np.random.rand(500_000)
        both = {"data": np.random.rand(500_000), "seen": 0}
        import sys; sys.earlier = (read, both["data"])
    """)
    outcome = notebook.job("""
        import os, pathlib
        both["seen"] += 1; total = read.sum()
        sent = pathlib.Path(os.environ["TRAINSHED_INPUT_DIR"], "cell")
        sum(file.stat().st_size for file in sent.iterdir())
    """)
    assert 8_000_000 < int(outcome.value) < 8_200_000
    assert jobs(notebook)[0]["results"]["total_bytes"] < 200_000
    assert jobs(notebook)[0]["results"]["fetched"]
    notebook.run("assert read is sys.earlier[0] and np.shares_memory(both['data'], sys.earlier[1])")
    notebook.run("assert both['seen'] == 1 and total == read.sum()")


def test_a_value_that_the_notebook_cannot_load_costs_only_itself(notebook):
    outcome = notebook.job("""
        class Fragile:
            def __reduce__(self): return int, ("not a number",)
        fragile = Fragile(); sturdy = 1
    """)
    assert "`fragile` cannot be loaded here: ValueError" in outcome.text("stderr")
    notebook.run("assert sturdy == 1 and 'fragile' not in globals()")


def test_a_python_with_nothing_installed(notebook, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    flags = f"--python {tmp_path / 'bare'} --env PYTHONPATH="
    notebook.run("""
        class Bold:
            def _repr_markdown_(self): return "**b**"
        import json, numpy; json.table = numpy.arange(3)
    """)
    outcome = notebook.job("import sys; display(Bold()); where = sys.prefix", flags)
    assert "json.table (it could not be loaded (ModuleNotFoundError" in outcome.text("stderr")
    notebook.run("assert json.table.sum() == 3; del json.table")
    assert "**b**" in [each["data"].get("text/markdown") for each in outcome.of("display_data")]
    assert notebook.run("where").value == repr(str(tmp_path / "bare")) != repr(sys.prefix)
    assert "missing_dependency" in notebook.failing_job("!true", flags).error


def test_time_spent_loading_variables_is_not_a_hang(notebook):
    notebook.run("""
        import time
        class SlowToLoad:
            def __getstate__(self): return 1
            def __setstate__(self, state):
                end = time.monotonic() + 7
                while time.monotonic() < end: pass
        slow = SlowToLoad()
    """)
    outcome = notebook.job("type(slow).__name__", "--hang-timeout 5s --retries 0")
    assert outcome.value == "'SlowToLoad'"
