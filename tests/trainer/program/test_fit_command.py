"""`trainshed fit`, as a job like any other."""

import json
import os
import random
import re

import numpy as np
import pytest

import keras_side
from harness import ROOT, TIMEOUT
from keras_side import FIT, assert_close, assert_same_history
from relay import Relay, at_message


def history_of(shed, name="history.json"):
    return json.loads((shed.workdir / name).read_text())["history"]


def killed_at(shed, *points):
    """Job flags that kill each attempt in turn at one point of its saves.

    A save has four: around the sync of its file, and once that is in place, around its folder's.
    """
    variables = {f"DIE_AT_FSYNC_{attempt}": point for attempt, point in enumerate(points, 1)}
    variables["LD_PRELOAD"] = ROOT / "build/release/tests/libdie_at_sync.so"
    variables["ASAN_OPTIONS"] = shed.env["ASAN_OPTIONS"] + ":verify_asan_link_order=0"
    return [f"--env={name}={value}" for name, value in variables.items()]


def test_it_trains_as_keras_does_and_goes_on_from_its_own_result(small, in_keras):
    flags = ("--epochs", 2, "--batch-size", 16, "--validation-split", 0.25, "--no-shuffle")
    first = small.cli(*FIT, *flags, "--output", "half.keras", "--history", "first.json")
    small.cli("fit", "half.keras", *FIT[2:], *flags, "--output=all.keras", "--history=second.json")

    keywords = {"epochs": 4, "batch_size": 16, "validation_split": 0.25, "shuffle": False}
    history, state = in_keras(
        keras_side.train, small.workdir / "model.keras", *keras_side.examples(100), **keywords
    )
    assert_close(in_keras(keras_side.load, small.workdir / "all.keras"), state)
    halves = history_of(small, "first.json"), history_of(small, "second.json")
    assert_same_history({name: halves[0][name] + halves[1][name] for name in halves[0]}, history)

    assert re.search(
        r"Epoch 2/2\n(.*\r)?5/5 ━{20} \d+s \d+.?s/step - accuracy: \S+ - loss: \S+ - val_accuracy",
        first.stdout.decode(),
    )
    metrics = map(json.loads, small.logs("1", "--metrics").stdout.splitlines())
    epochs = [(line["epoch"], line["val_loss"]) for line in metrics if "epoch" in line]
    assert epochs == list(enumerate(halves[0]["val_loss"], 1))


def test_over_a_network_it_gives_the_same_result(small, team):
    small.cli(*FIT, "--seed", 1, "--output", "here.keras")
    team.listen("--tls", "on")
    ann = team.user("ann")
    ann.cli(*FIT, "--seed", 1, "--output", "afar.keras", cwd=small.workdir)
    assert (small.workdir / "afar.keras").read_bytes() == (
        small.workdir / "here.keras"
    ).read_bytes()
    assert team.status("1")["spec"]["inputs"]
    small.close()


def test_sent_mounted_and_fetched_files_give_the_same_result(small, tmp_path):
    folder = small.workdir
    small.cli(*FIT, "--seed", 1, "--output", "here.keras")
    expected = (folder / "here.keras").read_bytes()

    # The data is sent though it is ignored, outside the folder, and has one name twice.
    (folder / ".gitignore").write_text("*.np?\n")
    np.savez(tmp_path / "data.npz", pictures=np.load(folder / "x.npy"))
    np.savez_compressed(folder / "data.npz", np.load(folder / "y.npy"))
    arrays = ("--x", "../data.npz:pictures", "--y", "data.npz")
    small.cli(*FIT[:2], *arrays, "--seed", 1, "--upload", "--output", tmp_path / "sent.keras")
    assert (tmp_path / "sent.keras").read_bytes() == expected
    small.cli("remove", "2")

    arrays = ("--x", "far/x.npy", "--y", "far/y.npy")
    mounted = small.cli(*FIT[:2], *arrays, "--seed", 1, "--mount", f"{folder}:far")
    assert b"holds 1 file" in mounted.stderr
    assert b"trainshed fetch 3" in mounted.stderr
    small.cli("fetch", "3", "results")
    assert (folder / "results/model.keras").read_bytes() == expected
    assert list(history_of(small, "results/history.json")) == ["accuracy", "loss"]

    small.cli(*FIT, "--seed", 2, "--output", "other.keras")
    assert (folder / "other.keras").read_bytes() != expected
    assert not list((small.home / "plans").iterdir())


def test_what_could_not_run_is_refused_before_it_queues(small, in_keras):
    in_keras(keras_side.save, "unsupported", small.workdir / "odd.keras")
    for words, problem in [
        (("fit", "odd.keras", *FIT[2:]), "odd_one.*GroupNormalization|GroupNormalization.*odd_one"),
        ((*FIT, "--memory", "2MiB"), r"needs [\d.]+ MiB .* one example .* --memory is 2 MiB"),
        ((*FIT, "--gpus", 2), "uses one GPU"),
        ((*FIT, "--epochs", "many"), "--epochs: 'many' is not a whole number"),
        ((*FIT, "--validation-split", 0.999), "leaves none of 100 examples for training"),
        ((*FIT, "--output", "missing/out.keras"), "cannot write missing/out.keras"),
        ((*FIT, "--output", "missing/out.keras", "--upload"), "cannot write missing/out.keras"),
        ((*FIT[:4], "--y", "z.npy"), "cannot open z.npy: No such file"),
        ((*FIT[:4], "--y", "z.npy", "--upload"), "cannot send z.npy: No such file"),
        (FIT[:4], "both --x and --y"),
    ]:
        refused = small.cli(*words, check=False)
        assert refused.returncode == 125
        assert re.search(problem, refused.stderr.decode())
    assert small.json("list") == []


def test_a_rerun_is_planned_for_its_files_as_they_are_then(small, in_keras):
    small.cli(*FIT, "--batch-size", 100)
    in_keras(keras_side.save, "wide", small.workdir / "model.keras")
    again = small.wait(small.cli("rerun", "1").stdout.decode().strip())
    assert [attempt["cause"] for attempt in again["attempts"]] == ["none"]
    first = small.status("1")["attempts"][0]
    assert again["attempts"][0]["host_budget_bytes"] > first["host_budget_bytes"]


def test_a_nan_loss_stops_the_job_and_names_the_step(small):
    x = np.load(small.workdir / "x.npy")
    x[65] = np.nan
    np.save(small.workdir / "x.npy", x)
    flags = ("--batch-size", 10, "--no-shuffle", "--output", "out.keras")
    assert small.cli(*FIT, *flags, check=False).returncode == 1
    [attempt] = small.status("1")["attempts"]
    assert attempt["cause"] == "user_error"
    assert "NaN or infinite at step 7 (batch 7 of epoch 1)" in attempt["summary"]
    assert "learning rate" in attempt["advice"]
    assert not (small.workdir / "out.keras").exists()


@pytest.mark.release_only
def test_killed_at_random_steps_it_ends_with_the_same_bits(small, in_keras):
    in_keras(keras_side.save, "random", small.workdir / "model.keras")
    flags = (*FIT, "--epochs", 60, "--batch-size", 7, "--validation-split", 0.2, "--seed", 3)
    small.cli(*flags, "--output", "calm.keras", "--history", "calm.json")

    checkpoint = small.workdir / "saves/checkpoint.keras"
    saving = ("--checkpoint-dir", "saves", "--checkpoint-steps", 5, "--quiet")
    # Each attempt finishes some of the 144 saves, and dies at another point of the next.
    chance = random.Random(0)
    kills = killed_at(small, *(4 * chance.randint(1, 30) + point for point in (1, 2, 3, 4)))
    results = ("--output", "hit.keras", "--history", "hit.json")
    said = small.cli(*flags, *saving, *kills, *results).stderr.decode()
    assert [a["cause"] for a in small.status("2")["attempts"]] == ["killed"] * 4 + ["none"]
    assert len(set(re.findall("resuming after .*", said))) == 4
    assert (small.workdir / "hit.keras").read_bytes() == (small.workdir / "calm.keras").read_bytes()
    assert history_of(small, "hit.json") == history_of(small, "calm.json")
    assert os.listdir(checkpoint.parent) == [checkpoint.name]


def test_a_cancelled_job_saves_and_goes_on_to_the_same_bits(small, in_keras):
    flags = (*FIT, "--seed", 1, "--batch-size", 10)
    saving = (*flags, "--checkpoint-dir", "saves", "--checkpoint-steps", 10**9)
    client = small.spawn(*saving, "--epochs", 10**6, "--no-bar")
    client.stdout.readline()
    small.cli("cancel", "1")
    said = client.communicate(timeout=TIMEOUT)[1].decode()
    steps = int(re.search(r"stopped after step (\d+), and saved", said)[1])
    assert in_keras(keras_side.load, small.workdir / "saves/checkpoint.keras")[4] == steps

    epochs = ("--epochs", steps // 10 + 2, "--quiet")
    assert b"resuming after" in small.cli(*saving, *epochs, "--output", "resumed.keras").stderr
    small.cli(*flags, *epochs, "--output", "whole.keras")
    resumed, whole = (small.workdir / f"{name}.keras" for name in ("resumed", "whole"))
    assert resumed.read_bytes() == whole.read_bytes()


def test_another_budget_goes_on_from_a_checkpoint_and_another_seed_does_not(small, in_keras):
    flags = (*FIT, "--seed", 1, "--batch-size", 10)
    saving = (*flags, "--checkpoint-dir", "saves", "--checkpoint-steps", 23)
    epochs = ("--epochs", 4, "--quiet")
    small.cli(*saving, *epochs, *killed_at(small, 4), "--retries", 0, check=False)

    resumed = small.cli(*saving, *epochs, "--microbatch", 3, "--output", "resumed.keras")
    assert b"micro-batches of 3" in resumed.stderr
    assert b"resuming after batch 3 of epoch 3" in resumed.stderr
    small.cli(*flags, *epochs, "--output", "whole.keras")
    assert_close(
        *(in_keras(keras_side.load, small.workdir / f"{n}.keras") for n in ("resumed", "whole"))
    )

    other = small.cli(*saving, *epochs, "--seed", 2, check=False)
    assert other.returncode == 1
    assert b"is of a run with another model, data, batch size or seed" in other.stderr


def test_a_full_disk_is_named(mounted_shed, tmp_path, in_keras):
    (tmp_path / "tiny").mkdir()
    shed = mounted_shed(f"mount -t tmpfs -o size=64k tmpfs {tmp_path}/tiny")
    in_keras(keras_side.save, "wide", shed.workdir / "model.keras")
    keras_side.save_arrays(shed.workdir, *keras_side.examples(8))
    assert shed.cli(*FIT, "--output", tmp_path / "tiny/out.keras", check=False).returncode == 1
    [attempt] = shed.status("1")["attempts"]
    assert attempt["cause"] == "disk_full"
    assert "out.keras" in attempt["summary"]


@pytest.mark.release_only
def test_installed_on_tmpfs_it_plans_for_its_own_code(mounted_shed, tree, tmp_path, in_keras):
    place = tmp_path / "tmpfs"
    place.mkdir()
    shed = mounted_shed(f"mount -t tmpfs -o size=512m none '{place}'; cp -r '{tree}/.' '{place}'")
    shed.program = place / "bin/trainshed"
    in_keras(keras_side.save, "classifier", shed.workdir / "model.keras")
    keras_side.save_arrays(shed.workdir, *keras_side.examples(100))
    shed.cli(*FIT, "--epochs", 200, "--quiet")
    [attempt] = shed.status("1")["attempts"]
    assert attempt["cause"] == "none"
    assert attempt["peak_host_bytes"] <= attempt["host_budget_bytes"]


def test_inputs_that_the_server_drops_are_sent_again(small):
    def drop_all():
        for path in (small.home / "blobs").glob("*/*"):
            path.unlink()

    small.start()
    with Relay(small.home) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setitem(small.env, "TRAINSHED_SERVER", relay.address)
        patch.setitem(small.env, "TRAINSHED_TOKEN", relay.token)
        relay.on_request["SubmitJob"] = at_message(1, drop_all)
        done = small.cli(*FIT, "--epochs=2", "--output=out.keras", "--history=history.json")
    assert done.stderr.count(b"has dropped part of the upload") == 1
    assert len(history_of(small)["loss"]) == 2
