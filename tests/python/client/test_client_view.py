"""The live view."""

import dataclasses
import math
import re
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
from jupyter_client.manager import start_new_kernel

from harness import TIMEOUT, wait_until
from scripts import python_command
from trainshed.view import LiveView
from trainshed.view.card import render_html
from trainshed.view.progress import MAX_POINTS, Progress

MARKUP = '<img src=x onerror="alert(1)"></div>&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def progress_of(*reports):
    progress = Progress()
    for metrics in reports:
        progress.add(metrics)
    return progress


def test_a_long_curve_keeps_its_shape_in_few_points():
    progress = progress_of(*({"step": n, "steps": 40_000, "loss": -n} for n in range(20_001)))
    points = progress.curves["loss"].points()
    assert MAX_POINTS // 2 <= len(points) <= MAX_POINTS
    assert all(y == pytest.approx(-x) for x, y in points)
    assert points[0][0] < 200
    assert points[-1][0] > 19_800
    assert progress.fraction() == 0.5


def test_a_retry_redraws_the_curve_from_its_checkpoint():
    reports = [{"epoch": n, "loss": 1} for n in range(5)] + [{"epoch": 2, "loss": 7}]
    assert progress_of(*reports).curves["loss"].points() == [(0, 1), (1, 1), (2, 7)]


def test_a_curve_that_is_behind_leaves_the_others_whole():
    progress = progress_of(
        {"step": 1, "loss": 3}, {"step": 9, "loss": 2}, {"step": 1, "train/loss": 3}
    )
    assert (progress.curves["loss"].points(), progress.span) == ([(1, 3), (9, 2)], (1, 9))


def test_a_script_with_a_bar_and_an_event_file_shows_its_latest_loss_and_time_left(client, gate):
    source = f"""
        import time, tqdm
        from tensorboard.summary import Writer
        writer = Writer("runs")
        for step in (bar := tqdm.trange(1000, mininterval=0)):
            bar.set_postfix(loss=100 - step)
            writer.add_scalar("train/loss", 100 - step, step)
            writer.flush()
            time.sleep(0.03)
            if step == 40:
                open({str(gate)!r}).read()
    """
    job = client.submit(python_command(source))
    wait_until(lambda: progress_of(*job.metrics()).latest == {"loss": 60, "train/loss": 60})
    shown = r"step 40 of 1,000, \d[^<]* left"
    wait_until(lambda: re.search(shown, LiveView(job).bundle()["text/html"]))


def test_any_text_or_number_from_a_job_stays_harmless(client):
    job = client.submit(python_command(f"raise ValueError({MARKUP!r})"), name=MARKUP)
    status = dataclasses.replace(job.wait(), wait_reason=MARKUP, command=("\udce9",))
    odd = [math.nan, math.inf, -1e308, 1e308, 10**400, 5e-324, 0, None, "x", [1], True]
    reports = [{"loss": a, f"loss {MARKUP}": 1, "step": b, "steps": a} for a in odd for b in odd]
    for shown in [*([metrics] for metrics in reports), reports]:
        html = render_html(status, progress_of(*shown), datetime.now(UTC), MARKUP)
        page = Page(html)
        assert page.tags <= {"div", "span", "svg", "path", "text", "polyline", "circle"}
        assert not {name for name in page.attributes if re.match("on|src|href", name)}
        assert page.text.count(MARKUP) >= 4
        assert not re.search(r'="[^"]*\b(nan|inf)', html)
    assert status.attempts[0].advice in page.text
    assert "user_error" in LiveView(job).bundle()["text/html"]


def test_a_notebook_shows_a_job_while_other_cells_run(user, gate, tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        user.env[name] = str(tmp_path / "jupyter")
        monkeypatch.setenv(name, user.env[name])
    manager, kernel = start_new_kernel(startup_timeout=TIMEOUT, env=user.env, cwd=user.workdir)
    display_ids = set()

    def wait_for_view(text):
        while True:
            message = kernel.get_iopub_msg(TIMEOUT)
            assert message["msg_type"] != "error", message["content"]
            if "display_data" in message["msg_type"]:
                display_ids.add(message["content"]["transient"]["display_id"])
                html = message["content"]["data"]["text/html"]
                if text in Page(html).text:
                    return html

    try:
        first = user.submit(*gate.command)
        kernel.execute(f"""
            import os, time, trainshed
            def train():
                if os.environ["TRAINSHED_ATTEMPT"] == "1":
                    os.abort()
                for step in range(1, 6):
                    trainshed.report(step=step, total_steps=10, loss=1 / step)
                time.sleep(3600)
            job = trainshed.connect().submit(train, after="{first}", memory="300M")
            job
        """)
        assert "queued" in wait_for_view(f"job {first}")
        gate.open()
        running = wait_for_view("step 5 of 10")
        assert len(re.search(r'<polyline points="([^"]*)"', running)[1].split()) == 5
        for text in ("running", "loss 0.2", "of a 300 MiB cap", "attempt 1, native_crash"):
            assert text in Page(running).text
        kernel.execute("job.cancel()")
        wait_for_view("cancelled")
        assert len(display_ids) == 1
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
