"""The models that the trainer's benchmark times, their targets, and the arithmetic of each."""

from dataclasses import dataclass

from benchmarks.models import WORKLOADS, Workload
from benchmarks.stock_models import STOCK_WORKLOADS

FLOAT32, BFLOAT16 = "float32", "mixed_bfloat16"  # Keras's names for the dtype policies.
STEPS_PER_EXECUTION = 32
# Speed-ups over the fastest peer of the same policy, for the stock models.
STOCK_SPEEDUP, STOCK_MEAN_SPEEDUP, BFLOAT16_SPEEDUP = 1.3, 2, 1.5


@dataclass(frozen=True)
class Goal:
    workload: Workload
    speedup: float  # Over the fastest peer, in float32.
    steps: int  # In an epoch, which should take the fastest peer about a second.
    # The multiply-adds of matrix products that one example needs, forward and backward. Whatever
    # the trainer may save is left out, so the share of the peak that follows is a lower bound.
    multiply_adds: float


def _trained(first: float, others: float) -> float:
    """From the multiply-adds of a forward pass. The first layer needs no input gradient."""
    return 2 * first + 3 * others


# Winograd's algorithm on tiles of 4x4 does a 3x3 convolution with this share of the products.
# The same share of a gradient is left behind a 2x2 max pool.
_WINOGRAD = 1 / 4


def _augmented_cnn() -> float:
    first, second = 9 * 32 * 28**2 * _WINOGRAD, 9 * 32 * 64 * 14**2 * _WINOGRAD
    return _trained(first, second + (3136 + 10) * 128)


def _wide_kernel_cnn() -> float:
    """Behind the global max pool, a filter has a gradient at one place only."""
    return sum(height * 1200 * 42 * (151 - height + 1) for height in (1, 2, 3, 5))


def _resnet50() -> float:
    total, channels = 2048 * 1000.0, 64
    for width, blocks, side in ((64, 3, 56), (128, 4, 28), (256, 6, 14), (512, 3, 7)):
        weights = blocks * (9 * _WINOGRAD + 4) * width**2
        # The first convolutions of the blocks, and the first block's shortcut.
        weights += (blocks - 1) * 4 * width**2 + 5 * channels * width
        total += weights * side**2
        channels = 4 * width
    return _trained(7 * 7 * 3 * 64 * 112**2, total)


def _mobilenet_v2() -> float:
    total = (9 + 16) * 32 * 112**2 + 320 * 1280 * 7**2 + 1280 * 1000
    channels, side = 16, 112
    stages = ((24, 2, 56), (32, 3, 28), (64, 4, 14), (96, 3, 14), (160, 3, 7), (320, 1, 7))
    for width, blocks, new_side in stages:
        for _ in range(blocks):
            total += 6 * channels * (channels * side**2 + (9 + width) * new_side**2)
            channels, side = width, new_side
    return _trained(9 * 3 * 32 * 112**2, total)


_BIGRU = _trained(2 * 311 * 768 * 200, (2 * 256 * 768 + 512 * 19) * 200)
# For each token and block: four projections, the scores and their use, and two Dense layers.
_TRANSFORMER = _trained(0, 128 * 2 * (4 * 128**2 + 2 * 128 * 128 + 2 * 128 * 512))
_WIDE_MLP = _trained(784 * 2048, (2 * 2048 + 10) * 2048)
_LANGUAGE_MODEL = _trained(0, 64 * ((256 + 3 * 512) * 4 * 512 + 512 * 10_000))

GOALS = {
    name: Goal((WORKLOADS | STOCK_WORKLOADS)[name], speedup, steps, multiply_adds)
    for name, speedup, steps, multiply_adds in (
        ("augmented_cnn", 1.5, 32, _augmented_cnn()),
        ("wide_kernel_cnn", 2.5, 2, _wide_kernel_cnn()),
        ("masked_bigru", 2.5, 4, _BIGRU),
        ("tiny_mlp", 5, 4096, _trained(64 * 64, 64 * 64)),
        ("adagrad_embedding", 2, 64, _trained(0, 128 * 20)),
        ("resnet50", STOCK_SPEEDUP, 1, _resnet50()),
        ("mobilenet_v2", STOCK_SPEEDUP, 1, _mobilenet_v2()),
        ("transformer", STOCK_SPEEDUP, 8, _TRANSFORMER),
        ("wide_mlp", STOCK_SPEEDUP, 8, _WIDE_MLP),
        ("lstm_language_model", STOCK_SPEEDUP, 2, _LANGUAGE_MODEL),
    )
}
