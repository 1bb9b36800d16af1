"""Has the release build write a state folder, which test_old_state.py opens with each later one.

usage: ./dev exec frameworks python tests/compatibility/make_state.py NEW_FOLDER

It works in namespaces, so that the folder holds no path, account or name of this machine.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[2] / "build/release/bin/trainshed"
HOME, WORK = Path("/var/tmp/state"), Path("/var/tmp/work")
ENV = {"PATH": "/usr/bin:/bin", "TRAINSHED_HOME": str(HOME), "TRAINSHED_GPUS": "none"}
ENV["TRAINSHED_USERS_TRUST_EACH_OTHER"] = "yes"
DISGUISE = """
    exec 3<"$0"
    hostname example
    mount -t tmpfs tmpfs /var/tmp
    echo 00000000-0000-0000-0000-000000000000 >/var/tmp/boot
    mount --bind /var/tmp/boot /proc/sys/kernel/random/boot_id
    exec unshare --user --map-user=65534 --map-group=65534 "$@"
"""
# A server makes these again. RocksDB's own diary and options are of no use to the next.
LEFT_OUT = (
    "server.*",
    "*.lock",
    "reserve",
    "spools",
    "workers",
    "tls",
    "LOCK",
    "LOG*",
    "OPTIONS-*",
)

TRAINS = 'echo epoch 1; echo warning >&2; cp data "$TRAINSHED_OUTPUT_DIR/model"'
RESUMES = """
    step=$TRAINSHED_CHECKPOINT_DIR/step
    if [ -f "$step" ]; then echo "resumed at $(cat "$step") with $RATE and $(cat data)"; exit; fi
    echo saving; echo 7 >"$step"
    until [ -f /var/tmp/crash ]; do sleep 0.05; done
    kill -9 $$
"""


def cli(*args, token=None, check=True):
    env = ENV | (
        {"TRAINSHED_SERVER": f"{HOME}/server.sock", "TRAINSHED_TOKEN": token} if token else {}
    )
    done = subprocess.run([PROGRAM, *args], cwd=WORK, env=env, stdout=subprocess.PIPE, check=check)
    return done.stdout.decode().strip()


def submit(name, script, *flags, token=None):
    flags = ["--upload", "--memory=32M", "--name", name, *flags]
    return cli("submit", *flags, "--", "sh", "-c", script, token=token)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def write_state(destination):
    WORK.mkdir()
    (WORK / "data").write_text("weights\n")
    tokens = {
        "alice": cli("user", "add", "alice", "--max-running=3").split()[-1],
        "bob": cli("user", "add", "bob").split()[-1],
    }
    cli("user", "revoke", "bob")
    cli("wait", submit("trained", TRAINS, token=tokens["alice"]))
    cli("wait", submit("failed", "echo no such column >&2; exit 3"), check=False)
    # The records so far go to a table, and the rest stay in the write-ahead log.
    cli("server", "stop")
    resumes = submit("resumes", RESUMES, "--env=RATE=0.01")
    submit("follows", "echo followed", "--after", resumes)
    cli("cancel", submit("cancelled", "true", "--after", resumes))
    wait_until((HOME / "jobs" / resumes / "checkpoints/step").exists)
    # A draining server does not start the crashed job again.
    with subprocess.Popen([PROGRAM, "server", "drain"], env=ENV):
        wait_until(lambda: json.loads(cli("server", "status", "--json"))["draining"])
        Path("/var/tmp/crash").touch()
    shutil.copytree(HOME, destination / "home", ignore=shutil.ignore_patterns(*LEFT_OUT))
    (destination / "tokens.json").write_text(json.dumps(tokens, indent=2) + "\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        try:
            write_state(Path("/proc/self/fd/3"))
        finally:
            cli("server", "stop")
    elif len(sys.argv) == 2:
        os.mkdir(sys.argv[1])
        unshare = ["unshare", "--user", "--map-root-user", "--mount", "--uts"]
        inside = [sys.executable, __file__, "--inside"]
        os.execvp("unshare", [*unshare, "sh", "-ec", DISGUISE, sys.argv[1], *inside])
    else:
        sys.exit(__doc__)
