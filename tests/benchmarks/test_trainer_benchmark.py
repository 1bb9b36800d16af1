"""The trainer benchmark's arithmetic and fairness. Its figures are for `./dev bench` to judge."""

import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks import trainer, trainer_timing
from benchmarks.stock_models import STOCK_WORKLOADS
from benchmarks.trainer_goals import BFLOAT16, FLOAT32, GOALS
from benchmarks.trainer_timing import Peer, Timing, time_epochs

PEAKS = {FLOAT32: 1e12, BFLOAT16: 0}


def contest(name, speedup, policy=FLOAT32):
    peers = {
        Peer("jax"): Timing(note="cut off"),
        Peer("tensorflow"): Timing(2 * speedup),
        Peer("torch", ("torch.compile",)): Timing(speedup),
    }
    return trainer.Contest(name, policy, Timing(1), peers)


def test_a_row_is_against_the_fastest_peer_and_its_policys_target():
    contests = [contest("resnet50", 1.4), contest("resnet50", 1.4, BFLOAT16)]
    single, half = trainer.rows(contests, PEAKS)
    ratio = "1.40x: 1,000 ms against 1,400 ms (PyTorch with torch.compile)"
    assert (single.measured, single.met) == (f"{ratio}; 23% of the peak", True)
    assert (half.measured, half.met) == (ratio, False)


@pytest.mark.parametrize(("last", "met"), [(2.1, True), (1.9, False)])
def test_the_mean_is_geometric_and_over_the_stock_models(last, met):
    speedups = dict(zip(STOCK_WORKLOADS, (1, 4, 0.5, 8, last), strict=True))
    *_, mean, extremes = trainer.rows([contest(n, speedups.get(n, 20)) for n in GOALS], PEAKS)
    assert (mean.met, extremes.measured) == (met, "0.50x to 20.00x")


def test_a_model_that_the_trainer_fails_on_misses_its_target_and_leaves_no_mean():
    first, *others = (contest(name, 3) for name in STOCK_WORKLOADS)
    failed = trainer.Contest(first.name, FLOAT32, Timing(note="failed"), first.peers)
    assert [row.met for row in trainer.rows([failed, *others], PEAKS)] == [False] + [True] * 4


def printing(*epochs, then="signal.pause()"):
    script = f"import signal\nfor epoch in {epochs}: print(epoch, flush=True)\n{then}"
    return [sys.executable, "-c", script]


def test_a_peer_is_timed_after_its_first_epoch_and_only_once_if_it_is_far_behind():
    assert time_epochs(printing(90, 50, 20, 30, 1), math.inf, 60, 3) == Timing(30)
    assert time_epochs(printing(90, 50, 20, 30, 1), 10, 60, 3) == Timing(50)


def test_a_hopeless_peer_is_cut_off():
    assert time_epochs(printing(), 0.01, 0, 3).note.startswith("cut off, since starting")
    assert time_epochs(printing(1), 0.01, 60, 3).note.startswith("cut off, since an epoch")


def test_a_broken_peer_is_an_error_and_not_a_win():
    assert time_epochs(printing(then=""), 10, 60, 3).note == "not allowed for this model"
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        time_epochs(printing(1, then="1 / 0"), 10, 60, 3)


def measure_twins(name):
    """The weights that each twin trains, and the multiply-adds of one example in PyTorch."""
    os.environ["KERAS_BACKEND"] = "torch"
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.stock_torch_models import STOCK_MODELS

    workload, twin = STOCK_WORKLOADS[name], STOCK_MODELS[name]()
    in_keras = sum(math.prod(weight.shape) for weight in workload.build().trainable_weights)
    in_torch = sum(weight.numel() for weight in twin.optimizer.param_groups[0]["params"])
    # The counter does not see into fused attention, or into oneDNN's LSTM.
    torch.backends.mkldnn.enabled = False
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        twin.loss(*map(torch.from_numpy, workload.examples(1)))
    return in_keras, in_torch, counter.get_total_flops() / 2


@pytest.mark.full
@pytest.mark.release_only
def test_the_twins_are_of_one_size_and_no_arithmetic_is_counted_that_they_do_not_need():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        measured = dict(zip(STOCK_WORKLOADS, pool.map(measure_twins, STOCK_WORKLOADS), strict=True))
    for name, (in_keras, in_torch, forward) in measured.items():
        assert in_keras == in_torch, name
        # The backward pass is twice the forward one, but for the first layer's input gradient.
        least = 0.6 if name == "resnet50" else 0.94  # Only it gains from Winograd's algorithm.
        assert least <= GOALS[name].multiply_adds / (3 * forward) <= 1, name


@pytest.mark.full
@pytest.mark.release_only
def test_a_quick_run_stays_under_the_peak():
    first, *others = trainer.steps(["wide_mlp"], quick=True)
    assert 0 < int(first.measured.removesuffix("% of the peak").split()[-1]) <= 100
    assert others[0].subject.startswith(f"A step of wide_mlp in {BFLOAT16}")


@pytest.mark.full
@pytest.mark.release_only
def test_torch_compile_finds_its_compiler(tmp_path):
    trainer_timing.save(tmp_path, "tiny_mlp", FLOAT32)
    timings = trainer_timing.time_peers(tmp_path, "tiny_mlp", FLOAT32, quick=False)
    compiled = next(timing for peer, timing in timings if "torch.compile" in peer.options)
    assert compiled.note == ""
