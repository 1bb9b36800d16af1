"""Commands, terminals, ports and stacks of a running job."""

import random
import signal
import socket
import sys
import textwrap

import pytest

from harness import MIB, TIMEOUT, causes, is_alive, python, wait_until
from terminal import COLUMNS, DETACH, Terminal
from work_jobs import shell, write

# Sends back what it is sent, after the number of its attempt.
ECHO_SERVER = """
    import os, socketserver, sys

    class Echo(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(os.environ["TRAINSHED_ATTEMPT"].encode())
            while data := self.request.recv(65536):
                if data == b"crash":
                    os.abort()
                self.request.sendall(data)

    socketserver.ThreadingTCPServer.allow_reuse_address = True
    server = socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Echo)
    print("listening")
    server.serve_forever()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def forward(user, job, port):
    host, _, local = user.spawn("forward", job, port).stdout.readline().decode().partition(":")
    assert host == "127.0.0.1"
    return lambda: socket.create_connection((host, int(local)), TIMEOUT)


@pytest.fixture
def job(shed, gate):
    job = shed.submit("--upload", "--env=COLOUR=blue", "--memory=128M", *gate.command)
    gate.wait_for_job()
    return job


def test_a_command_has_the_jobs_folder_and_variables_and_its_own_streams(shed, me, job):
    script = 'echo "$COLOUR $TRAINSHED_JOB_ID $1"; pwd -P; echo bad >&2; exit 7'
    result = me.cli("exec", job, *shell(script, "$(two words)"), check=False)
    folder = (shed.home / "jobs" / job / "work").resolve()
    assert result.stdout.decode() == f"blue {job} $(two words)\n{folder}\n"
    assert (result.stderr, result.returncode) == (b"bad\n", 7)
    data = random.Random(0).randbytes(3 * MIB)
    assert me.cli("exec", job, "cat", input=data).stdout == data
    assert me.cli("exec", job, "no-such-program", check=False).returncode == 127
    assert shed.logs(job).stdout == b""


def test_a_command_ends_with_the_attempt_and_is_no_part_of_its_verdict(shed, me, job, gate):
    guest = me.spawn("exec", job, *shell("setsid sleep 1000 & echo $! $$; while :; do :; done"))
    pids = list(map(int, guest.stdout.readline().split()))
    gate.open()
    assert causes(shed.wait(job)) == ["none"]
    assert guest.wait(TIMEOUT) == 128 + signal.SIGKILL
    assert not any(map(is_alive, pids))
    assert "has ended" in me.refused("exec", job, "true")


def test_a_command_is_hung_up_on_when_its_client_goes(me, job):
    guest = me.spawn("exec", job, *shell("echo $$; exec sleep 1000"))
    pid = int(guest.stdout.readline())
    guest.kill()
    wait_until(lambda: not is_alive(pid))


def test_a_command_that_outgrows_the_budget_is_killed_and_the_job_is_not(shed, job, gate):
    hog = "import time; kept = [(b'x' * 2**20, time.sleep(0.002)) for _ in range(1000)]"
    result = shed.cli("exec", job, *python(hog), check=False)
    assert (result.returncode, b"needs its memory" in result.stderr) == (137, True)
    gate.open()
    assert causes(shed.wait(job)) == ["none"]


def test_a_shell_has_a_terminal_with_job_control(me, job):
    terminal = Terminal(me, "exec", "-it", job, "--", "env", "PS1=ready>", "sh")
    terminal.expect_next("ready>")
    terminal.type("stty size\r")
    terminal.expect_next(f"24 {COLUMNS}")
    terminal.resize(101, 33)
    terminal.type("until stty size | grep '33 1'; do :; done\r")
    terminal.expect_next("33 101")
    terminal.type("sh -c 'echo $((6 * 7)); exec sleep 1000'\r")
    terminal.expect_next("42")
    terminal.press_ctrl_c()
    terminal.expect_next("ready>")
    terminal.type("exit 5\r")
    assert terminal.exit_status() == 5


def test_a_job_on_a_terminal_is_left_and_returned_to(shed, me):
    source = """
        import getpass, os
        name = input("name? ")
        secret = getpass.getpass("secret? ")
        print(name.upper(), len(secret), os.get_terminal_size().columns)
    """
    first = Terminal(me, "run", "-it", *python(source))
    first.expect_next("name? ")
    first.wait_until_raw()
    first.type("äx\x7fnn\r")
    first.expect_next("secret? ")
    first.type(DETACH)
    assert (first.exit_status(), b"attach 1" in first.seen) == (0, True)
    assert shed.status("1")["state"] == "running"

    second = Terminal(me, "attach", "1")
    second.expect_next("secret? ")
    second.wait_until_raw()
    second.type("hunter2\r")
    second.expect_next(f"ÄNN 7 {COLUMNS}")
    assert second.exit_status() == 0
    assert b"hunter2" not in shed.logs("1").stdout


def test_ctrl_c_on_a_terminal_is_the_jobs_to_catch_and_never_brings_a_retry(shed, me):
    source = """
        import time
        try:
            print("first"), time.sleep(1000)
        except KeyboardInterrupt:
            print("second"), time.sleep(1000)
    """
    terminal = Terminal(me, "run", "-it", *python(source))
    terminal.wait_until_raw()
    for word in ("first", "second"):
        terminal.expect_next(word)
        terminal.press_ctrl_c()
    assert terminal.exit_status() == 130
    assert causes(shed.status("1")) == ["cancelled"]


def test_a_terminal_outlasts_a_crash_and_a_lost_server(shed):
    script = '[ $TRAINSHED_ATTEMPT = 2 ] || kill -SEGV $$; echo again; read a; echo "got $a"'
    terminal = Terminal(shed, "run", "-it", *shell("ulimit -c 0; " + script))
    terminal.expect_next("again")
    shed.kill_server()
    # Keys that are on their way to a server which dies are lost with it.
    wait_until(lambda: terminal.type("this\r") or shed.status("1")["state"] != "running")
    terminal.expect_next("got this")
    assert terminal.exit_status() == 0


def test_a_terminal_is_refused_where_there_is_none(shed, me, job):
    assert "not a" in me.refused("run", "-it", "true")
    terminal = Terminal(me, "attach", job)
    assert (terminal.exit_status(), b"has no terminal" in terminal.seen) == (125, True)
    assert len(shed.json("list")) == 1


def test_a_port_is_carried_both_ways_and_through_a_retry(shed, me):
    port = free_port()
    job = shed.submit(*python(ECHO_SERVER, port))
    connect = forward(me, job, port)
    with connect() as link, link.makefile("rb") as answers:
        data = random.Random(0).randbytes(50_000)
        link.sendall(data)
        link.shutdown(socket.SHUT_WR)
        assert answers.read() == b"1" + data
    with connect() as link:
        link.sendall(b"crash")
        shed.wait_for(job, lambda status: len(status["attempts"]) == 2)
    with connect() as link:
        assert link.recv(1) == b"2"


def test_only_a_port_of_the_jobs_own_is_reached(me, job):
    with socket.create_server(("127.0.0.1", 0)) as other:
        forwarder = me.spawn("forward", job, other.getsockname()[1])
        host, port = forwarder.stdout.readline().decode().split(":")
        with socket.create_connection((host, int(port))):
            assert any(b"another program has taken" in line for line in forwarder.stderr)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    for ports in ("0", "70000", "a:b", "1:2:3"):
        me.refused("forward", job, ports)


def test_peers_that_read_nothing_stall_nobody_else(shed):
    port = free_port()
    job = shed.submit("--memory=256M", *python(ECHO_SERVER, port))
    connect = forward(shed, job, port)
    flood = shed.spawn("exec", job, "yes")
    assert flood.stdout.readline() == b"y\n"
    with connect() as stalled:
        stalled.settimeout(1)
        with pytest.raises(TimeoutError):
            stalled.sendall(bytes(512 * MIB))
        with connect() as link:
            assert link.recv(1) == b"1"
        assert shed.cli("exec", job, "echo", "here").stdout == b"here\n"
        assert shed.cli("run", "echo", "too").stdout == b"too\n"
        shed.cli("cancel", job)
        assert shed.wait(job)["state"] == "cancelled"


def test_stacks_are_read_without_a_signal_or_a_stop(shed, me, gate):
    source = """
        import os, signal, sys, threading

        def wait_here():
            open(sys.argv[1]).read()

        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
            signal.signal(number, lambda *_: os._exit(1))
        child = os.fork()
        threading.Thread(target=threading.Event().wait, name="helper", daemon=True).start()
        os.write(1, b"ready\\n")
        wait_here()
        child and os.wait()
    """
    write(shed.workdir, {"train.py": source})
    job = shed.submit(sys.executable, "train.py", gate)
    shed.wait_for_output(job, "ready\nready")

    def stacks():
        text = me.cli("stack", job).stdout.decode()
        return text.count("train.py:5 in wait_here\n    train.py:12 in <module>") == 2 and text

    assert wait_until(stacks).count("helper, most recent call first") == 2
    gate.open()
    assert causes(shed.wait(job)) == ["none"]


def test_a_job_without_python_has_no_stack(me, job):
    assert "no Python process" in me.refused("stack", job)


HANGS = {
    "rank 1 is stuck": """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        print("started")
        if dist.get_rank() == 1:
            time.sleep(1000)
        dist.all_reduce(torch.ones(1))
    """,
    "loader worker 1 is stuck": """
        import time, torch
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return time.sleep(1000) if index == 3 else index
        for batch in torch.utils.data.DataLoader(Data(), num_workers=2):
            print("started")
    """,
}


@pytest.mark.release_only
@pytest.mark.parametrize("culprit", HANGS)
def test_a_hang_names_the_one_that_is_stuck_and_not_one_that_waits(shed, culprit):
    write(shed.workdir, {"train.py": HANGS[culprit]})
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, *launcher * ("rank" in culprit), "train.py"]
    job = shed.submit("--hang-timeout=15s", "--retries=0", "--env=GLOO_SOCKET_IFNAME=lo", *command)
    [attempt] = shed.wait(job)["attempts"]
    assert b"started" in shed.logs(job).stdout
    assert attempt["cause"] == "hang"
    assert culprit in attempt["summary"]
    assert "train.py:7" in attempt["summary"]


def test_python_reaches_a_job_too(script):
    source = """
        import socket, sys, trainshed

        job = trainshed.connect().submit([sys.executable, "-c", sys.argv[1], sys.argv[2]])
        done = job.exec(["sh", "-c", "rev; echo bad >&2; exit 3"], input=b"abc\\n")
        print(done.returncode, done.stdout, done.stderr)
        with job.forward(int(sys.argv[2])) as forward:
            print(socket.create_connection(("127.0.0.1", forward.port)).recv(1))
        print("in serve_forever" in job.stack())
    """
    said = script(source, textwrap.dedent(ECHO_SERVER), free_port())
    assert said == "3 b'cba\\n' b'bad\\n'\nb'1'\nTrue\n"
