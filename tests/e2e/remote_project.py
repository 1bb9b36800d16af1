"""A researcher's day on a server that is far away, whether that is one host or a cluster."""

import json
import subprocess
import sys

from harness import TIMEOUT, causes, wait_until
from terminal import Terminal
from work_jobs import write

PACKAGE = "labloss"
PACKAGE_SOURCE = "def loss(guess, truth): return ((guess - truth) ** 2).mean()"
FILES = {
    "requirements.txt": f"{PACKAGE}==1.0\n",
    "prep.py": """
        import numpy
        numpy.save("x.npy", numpy.linspace(-1, 1, 64, dtype="float32"))
    """,
    "train.py": """
        import os, time, labloss, numpy, torch
        from torch.utils.tensorboard import SummaryWriter

        x = torch.tensor(numpy.load("data/x.npy"))
        weight = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.2)
        writer = SummaryWriter("runs")
        for step in range(1, 101):
            optimizer.zero_grad()
            loss = labloss.loss(weight * x, 3 * x)
            loss.backward()
            optimizer.step()
            writer.add_scalar("train/loss", loss, step)
            if step % 10 == 0:
                torch.save({"step": step, "weight": weight.item()}, "best.pt")
            if step == 50:
                writer.flush()
                print("half way", flush=True)
                while not os.path.exists("go.lock"):
                    time.sleep(0.05)
        writer.close()
    """,
    "eval.py": """
        import labloss, torch
        saved = torch.load("model/best.pt")
        breakpoint()
        print("weight", round(saved["weight"], 2), "at", saved["step"])
    """,
}
GET = """
import sys, urllib.request
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1]).read().decode())
"""
CURVE = "data/plugin/scalars/scalars?run=.&tag=train/loss"


def work_through_a_project(user, disturb, prefix=(), client=None):
    """The server's Python has PyTorch, and its index has PACKAGE.

    `disturb` breaks the user's connection for a while. `prefix` goes before a command that is to
    run on the user's network. `client` is the same user with the client that is to do the work.
    """
    import torch

    client = client or user
    write(user.workdir, FILES)
    assert client.cli("run", "python", "-c", f"import {PACKAGE}", check=False).returncode == 1
    flags = ("--memory=2G", "--requirements=requirements.txt")
    prep = client.submit(*flags, "python", "prep.py")
    train = client.submit(*flags, f"--input={prep}:data", "python", "train.py")
    debugger = Terminal(client, "run", "-it", *flags, f"--input={train}:model", "python", "eval.py")
    debugger.expect(b"waiting for job")
    user.wait_for_output(train, "half way", 2 * TIMEOUT)

    assert "best.pt" in client.cli("ls", train).stdout.decode()
    client.cli("fetch", "--only=best.pt", train, "../early")
    assert torch.load(user.workdir / "../early/best.pt")["step"] == 50
    user.wait_for(train, lambda job: job["attempts"][0].get("progress", {}).get("step") == 50)
    assert "train.py:" in client.cli("stack", train).stdout.decode()

    # Given no port, it takes the first one that is free.
    board = client.spawn("exec", train, "tensorboard", "--logdir=runs", "--load_fast=false")
    address = next(line for line in board.stderr if b"http://localhost:" in line)
    port = address.split(b"localhost:")[1].split(b"/")[0].decode()
    local = client.spawn("forward", train, port).stdout.readline().decode().strip()

    def get(path):
        command = [*prefix, sys.executable, "-c", GET, f"http://{local}/{path}"]
        return subprocess.run(command, capture_output=True, timeout=TIMEOUT, check=False).stdout

    assert b"TensorBoard" in wait_until(lambda: get(""))
    wait_until(lambda: len(json.loads(get(CURVE) or "[]")) == 50)

    disturb()
    client.cli("exec", train, "touch", "go.lock")
    debugger.expect_next("(Pdb) ")
    debugger.wait_until_raw()
    debugger.type("p saved['step'] * 7\r")
    debugger.expect_next("700")
    debugger.type("saved['step'] = 'the end'\rc\r")
    debugger.expect_next("weight 3.0 at the end")
    assert debugger.exit_status() == 0
    assert [causes(job) for job in user.json("list")[:3]] == [["none"]] * 3
