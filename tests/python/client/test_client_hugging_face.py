"""The example for Hugging Face's Trainer. It downloads distilgpt2."""

import json
import os
import re
import signal
import sys

import pytest

from harness import ROOT, wait_until

SCRIPT = ROOT / "examples/hugging_face/train.py"


@pytest.mark.full
@pytest.mark.release_only
@pytest.mark.timeout(1800)
def test_the_stock_trainer_resumes_after_a_kill_in_the_middle_of_a_save(client, user, descendants):
    small = ["--steps", 6, "--save-steps", 2, "--batch-size", 1, "--block-size", 32]
    job = client.submit([sys.executable, SCRIPT, *small], checkpoint_dir="checkpoints", memory="4G")
    second = user.workdir / "checkpoints/checkpoint-4"
    wait_until(lambda: second.exists() or job.status().ended, timeout=900)
    assert second.exists(), job.logs()
    (pid,) = (pid for pid, words in descendants.alive().items() if str(SCRIPT) in words)
    os.kill(pid, signal.SIGKILL)
    job.result()

    killed, *stumbled, resumed = job.status().attempts
    assert (killed.cause, resumed.made_progress, resumed.cause) == ("killed", True, "none")
    assert ["without checkpoint-4" in attempt.recovery for attempt in stumbled] in ([], [True])
    printed = job.logs("stdout", attempt=resumed.number)
    # On a fast disk the second save may have won the race with the kill.
    step = int(re.search(r"resuming from checkpoints/checkpoint-([24])\n", printed)[1])
    before, after = (re.findall(r"'loss': (\S+)", text) for text in (job.logs(attempt=1), printed))
    assert len(after) == 6 - step
    assert after[: 4 - step] == before[step:4]
    state = json.loads((user.workdir / "checkpoints/checkpoint-6/trainer_state.json").read_text())
    assert [entry["step"] for entry in state["log_history"]] == [1, 2, 3, 4, 5, 6]
    assert (user.workdir / "model/model.safetensors").stat().st_size > 300 << 20
