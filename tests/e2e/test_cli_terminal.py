"""`trainshed run` on a real terminal: Ctrl-C, a lost terminal and progress bars."""

import os
import re
import signal

import pytest

from harness import python, wait_until
from terminal import COLUMNS, Terminal

SAVES_ON_SIGTERM = """
    import signal, sys
    signal.signal(signal.SIGTERM, lambda *_: print("saving") or open(sys.argv[1]).read() or exit())
    print("ready")
    signal.pause()
"""


def interrupt_once(shed, gate):
    """Runs a job, presses Ctrl-C, and returns while the job is saving at the gate."""
    terminal = Terminal(shed, "run", "--stop-grace", "1h", *python(SAVES_ON_SIGTERM, gate))
    terminal.expect(b"ready")
    terminal.press_ctrl_c()
    terminal.expect(b"saving")
    return terminal


def test_ctrl_c_cancels_and_shows_the_last_words(shed, gate):
    terminal = interrupt_once(shed, gate)
    gate.open()
    assert terminal.exit_status() == 130
    assert any(line.startswith("trainshed: cancelling job") for line in terminal.screen())
    (job,) = shed.json("list")
    assert (job["state"], job["attempts"][0]["exit_code"]) == ("cancelled", 0)


def test_a_second_ctrl_c_kills(shed, gate):
    terminal = interrupt_once(shed, gate)
    terminal.press_ctrl_c()
    assert terminal.exit_status() == 130
    assert shed.json("list")[0]["attempts"][0]["signal"] == signal.SIGKILL


def test_ctrl_c_cancels_a_queued_job_and_no_other(shed, gate):
    first = shed.submit(*gate.command)
    terminal = Terminal(shed, "run", "--after", first, "true")
    terminal.expect(b"waiting for job")
    terminal.press_ctrl_c()
    assert terminal.exit_status() == 130
    assert [job["state"] for job in shed.json("list")] == ["cancelled", "running"]


def test_ctrl_c_cancels_while_the_server_is_stopped(shed, gate):
    terminal = Terminal(shed, "run", *gate.command)
    gate.wait_for_job()
    shed.cli("server", "stop")
    terminal.expect(b"the server was stopped")
    terminal.press_ctrl_c()
    assert terminal.exit_status() == 130
    assert shed.json("list")[0]["state"] == "cancelled"


def test_a_third_ctrl_c_gives_up_on_a_frozen_server(shed, gate):
    terminal = Terminal(shed, "run", *gate.command)
    gate.wait_for_job()
    server = shed.server_pid()
    os.kill(server, signal.SIGSTOP)
    try:
        wait_until(lambda: terminal.press_ctrl_c() or terminal.process.poll())
    finally:
        os.kill(server, signal.SIGCONT)
    assert terminal.exit_status() == 130


def test_ctrl_c_gets_through_while_nobody_reads_the_output(shed, gate):
    run = shed.spawn("run", "sh", "-c", f"head -c 5000000 /dev/zero; cat {gate}")
    gate.wait_for_job()
    run.stdout.read(1)
    run.send_signal(signal.SIGINT)
    assert shed.wait(shed.json("list")[0]["id"])["state"] == "cancelled"
    assert 1 + len(run.stdout.read()) == 5_000_000
    assert run.wait() == 130


def test_ctrl_c_in_logs_leaves_the_job_alone(shed, gate):
    job_id = shed.submit("sh", "-c", f"echo ready; cat {gate}")
    terminal = Terminal(shed, "logs", "-f", job_id)
    terminal.expect(b"ready")
    terminal.press_ctrl_c()
    assert terminal.exit_status() == -signal.SIGINT
    gate.open()
    assert shed.wait(job_id)["state"] == "succeeded"


def test_a_lost_terminal_leaves_the_job_and_the_server_running(shed, gate):
    terminal = Terminal(shed, "run", "sh", "-c", f"echo before; cat {gate}; echo after")
    terminal.expect(b"before")
    server = shed.server_pid()
    terminal.keyboard.close()
    assert terminal.process.wait() == -signal.SIGHUP
    gate.open()
    assert shed.logs(shed.json("list")[0]["id"], "-f").stdout == b"before\nafter\n"
    assert shed.server_pid() == server


def test_sigterm_leaves_the_job_running_and_says_so(shed, gate):
    run = shed.spawn("run", "sh", "-c", f"echo ready; cat {gate}")
    run.stdout.readline()
    run.terminate()
    assert run.wait() == -signal.SIGTERM
    job_id = shed.json("list")[0]["id"]
    assert f"trainshed logs -f {job_id}" in run.stderr.read().decode()
    gate.open()
    assert shed.wait(job_id)["state"] == "succeeded"


def test_a_closed_stdout_leaves_the_job_running_and_says_so(shed, gate):
    run = shed.spawn("run", "sh", "-c", f"echo unread; cat {gate}")
    run.stdout.close()
    assert run.wait() == 141
    job_id = shed.json("list")[0]["id"]
    assert f"trainshed logs -f {job_id}" in run.stderr.read().decode()
    gate.open()
    assert shed.wait(job_id)["state"] == "succeeded"


def test_a_tqdm_bar_is_live_and_fills_one_line(shed, gate):
    source = """
        import sys, tqdm
        for step in tqdm.trange(10, mininterval=0):
            if step == 5:
                open(sys.argv[1]).read()
    """
    terminal = Terminal(shed, "run", *python(source, gate))
    terminal.expect(b" 5/10")
    gate.open()
    assert terminal.exit_status() == 0
    (bar,) = terminal.screen()
    assert re.fullmatch(r"100%\|█+\| 10/10 \[.*\]", bar)
    assert COLUMNS - 2 <= len(bar) <= COLUMNS


@pytest.mark.release_only
def test_a_keras_bar_is_redrawn_in_place(shed):
    source = """
        import keras, numpy
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        # With no such callback Keras draws from several threads, which garbles a bar by itself.
        in_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)
        model.fit(numpy.ones((64, 4)), numpy.ones(64), batch_size=8, epochs=2, callbacks=[in_step])
    """
    terminal = Terminal(shed, "run", "--env", "KERAS_BACKEND=torch", *python(source))
    assert terminal.exit_status() == 0
    lines = terminal.screen()[-4:]
    assert lines[::2] == ["Epoch 1/2", "Epoch 2/2"]
    for bar in lines[1::2]:
        assert re.fullmatch(r"8/8 ━{20} \d+s \d+[mu]?s/step - loss: [\d.e-]+", bar), terminal.seen
    assert b"1/8" in terminal.seen
